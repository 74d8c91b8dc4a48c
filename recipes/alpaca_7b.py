"""Fine-tune a 7B student on Alpaca with 4-bit LoRA, training on the better half of the rows.

    accelerate launch recipes/alpaca_7b.py

The paper's student:  --model_name_or_path meta-llama/Llama-2-7b-hf
A teacher:            --teacher_model NAME [--teacher_base_url URL]
No curation:          --baseline --output_dir runs/baseline
Did curation help?    --compare_baseline
"""

from srt.recipe import run

if __name__ == "__main__":
    run(model_name_or_path="Qwen/Qwen2.5-7B", dataset_name="tatsu-lab/alpaca", output_dir="runs/alpaca_7b")
