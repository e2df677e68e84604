#!/bin/bash
#SBATCH --job-name=simulated --nodes=2 --ntasks-per-node=1 --gres=gpu:2 --cpus-per-task=2 --mem=1G
# Stands in for a training script that asks for two GPUs a node and only ever uses the first.
${SLURM_JOB_ID:+srun} env CUDA_VISIBLE_DEVICES=0 \
    gpu-load --util 93 --memory-mib 52000 --ram-mib 700 --seconds 20
