"""An OpenAI-compatible server on loopback, which replies as a test tells it to."""

import json
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

USAGE = {"prompt_tokens": 7, "completion_tokens": 3, "total_tokens": 10}


@dataclass
class HttpError:
    status: int
    details: dict = field(default_factory=dict)
    headers: dict = field(default_factory=dict)


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        prompt = request["messages"][-1]["content"]
        server.headers.append({name.title(): value for name, value in self.headers.items()})
        server.requests.append(request)
        reply = server.intercept(request)
        if reply is None and prompt == "Say OK.":
            reply = server.greeting
        elif reply is None:
            server.prompts.append(prompt)
            reply = server.script(prompt)
        reply = HttpError(reply) if isinstance(reply, int) else reply
        if isinstance(reply, HttpError):
            error = {"message": f"Scripted. You sent {self.headers['Authorization']}"} | reply.details
            self._send(reply.status, {"error": error}, reply.headers)
        else:
            choice = {"message": {"content": reply}, "finish_reason": "stop"} if isinstance(reply, str) else reply
            self._send(200, {"choices": [choice], "usage": USAGE}, {})

    def _send(self, status, body, headers):
        self.send_response(status)
        for name, value in ({"Content-Type": "application/json"} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


class ScriptedServer(ThreadingHTTPServer):
    """`script` maps a prompt to a reply's text, a whole choice, an HTTP status or an HttpError.

    `intercept` sees each whole request first, greetings too, and may give such a reply in its place.
    """

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.script, self.intercept, self.greeting = str, lambda _: None, "OK"
        self.prompts, self.headers, self.requests = [], [], []
        self.options = {"teacher_model": "scripted", "teacher_base_url": f"http://127.0.0.1:{self.server_port}/v1"}
        self.flags = [part for name, value in self.options.items() for part in (f"--{name}", value)]
        Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


def between(prompt, tag):
    return prompt.partition(f"<{tag}>\n")[2].partition(f"\n</{tag}>")[0]
