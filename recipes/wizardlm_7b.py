"""Fine-tune a 7B student on WizardLM-70k with 4-bit LoRA. It takes the flags of alpaca_7b.py.

accelerate launch recipes/wizardlm_7b.py
"""

from srt.recipe import run

if __name__ == "__main__":
    run(
        model_name_or_path="Qwen/Qwen2.5-7B",
        dataset_name="WizardLMTeam/WizardLM_evol_instruct_70k",
        output_dir="runs/wizardlm_7b",
    )
