"""Fine-tune the paper's 13B student, which is gated, on WizardLM-70k with 4-bit LoRA.

accelerate launch --config_file accelerate_configs/multi_gpu.yaml recipes/wizardlm_13b.py
"""

from srt.recipe import run

if __name__ == "__main__":
    run(
        model_name_or_path="meta-llama/Llama-2-13b-hf",
        dataset_name="WizardLMTeam/WizardLM_evol_instruct_70k",
        output_dir="runs/wizardlm_13b",
        per_device_train_batch_size=2,
        learning_rate=1e-4,
    )
