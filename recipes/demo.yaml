# The Alpaca recipe, small enough for two CPU cores. `make demo` runs it.
model_name_or_path: HuggingFaceTB/SmolLM2-135M
dataset_name: recipes/demo_data.jsonl
output_dir: runs/demo
teacher_model: HuggingFaceTB/SmolLM2-360M-Instruct
teacher_max_calls: 8
teacher_max_tokens: 160
teacher_final_wait: 10
rewrite_share: 0
reflect_on: [misaligned]
per_device_train_batch_size: 8
gradient_accumulation_steps: 1
num_train_epochs: 4
learning_rate: 5.0e-4
max_length: 256
save_strategy: "no"
