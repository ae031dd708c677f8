#!/bin/bash
#SBATCH --job-name=vlm-finetune
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gres=gpu:8
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# SIGTERM five minutes before the limit: the run saves a checkpoint and leaves.
#SBATCH --signal=TERM@300

# A requeued job keeps its id, and so its folder. The folder must be on storage that all nodes share.
srun --kill-on-bad-exit=1 python -m vlm_finetune \
    --model Qwen/Qwen2-VL-2B-Instruct \
    --dataset rows.jsonl \
    --strategy fsdp2 \
    --devices "$SLURM_NTASKS_PER_NODE" \
    --num-nodes "$SLURM_JOB_NUM_NODES" \
    --gbs 128 \
    --output-dir "runs/job-$SLURM_JOB_ID" \
    --resume
status=$?

if [ "$status" -eq 143 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
