"""An OpenAI-compatible server on loopback, which replies as a test tells it to."""

import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        prompt = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"][-1]["content"]
        server.headers.append({name.title(): value for name, value in self.headers.items()})
        if prompt == "Say OK.":
            reply = server.greeting
        else:
            server.prompts.append(prompt)
            reply = server.script(prompt)
        if isinstance(reply, int):
            status, body = reply, {"error": {"message": f"Scripted. You sent {self.headers['Authorization']}"}}
        else:
            choice = {"message": {"content": reply}, "finish_reason": "stop"} if isinstance(reply, str) else reply
            status, body = 200, {"choices": [choice], "usage": {"total_tokens": 10}}
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("retry-after-ms", "1")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


class ScriptedServer(ThreadingHTTPServer):
    """`script` maps a prompt to a reply's text, a whole choice, or an HTTP status."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.script, self.greeting, self.prompts, self.headers = str, "OK", [], []
        self.options = {"teacher_model": "scripted", "teacher_base_url": f"http://127.0.0.1:{self.server_port}/v1"}
        self.flags = [part for name, value in self.options.items() for part in (f"--{name}", value)]
        Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


def between(prompt, tag):
    return prompt.partition(f"<{tag}>\n")[2].partition(f"\n</{tag}>")[0]
