#!/usr/bin/env bash
# A service on Slurm's CPU nodes, and a training job on its GPU nodes. They share only a private folder.
#
#   sbatch --partition=cpu --nodes=4 --exclusive deploy/slurm.sh serve configs/service-cluster.yaml
#   sbatch --partition=gpu --nodes=2 --ntasks-per-node=8 --gpus-per-node=8 deploy/slurm.sh train python train.py
#
# train.py gets its loader with:
#   connect(os.environ["LOADER_URL"], "train", tls_ca=os.environ["LOADER_CA"], rank="auto", timeout=1800)
#
# The config has no `listen` of its own. If the service's job ends, submit it again with --nodelist to keep
# its first node, and the trainers go on.
set -euo pipefail
umask 077
shared=${LOADER_FOLDER:-$HOME/.shardloader-service}
mkdir -p "$shared"

serve() {
  local config=$1 head others folder printed
  head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
  # They are kept, so that a service which comes back is one that its trainers trust.
  for secret in token ray-token; do
    [ -s "$shared/$secret" ] || openssl rand -hex 32 >"$shared/$secret"
  done
  [ -s "$shared/$head.crt" ] || openssl req -x509 -newkey rsa:3072 -nodes -days 365 -subj "/CN=shardloader" \
    -addext "subjectAltName=DNS:$head" -keyout "$shared/$head.key" -out "$shared/$head.crt" 2>/dev/null
  export RAY_AUTH_MODE=token RAY_AUTH_TOKEN_PATH=$shared/ray-token

  local start=(ray start --block --labels=role=data --disable-usage-stats)
  srun --nodes=1 --ntasks=1 --nodelist="$head" "${start[@]}" --head --port=6379 --include-dashboard=false &
  local head_step=$!
  if [ "$SLURM_JOB_NUM_NODES" -gt 1 ]; then
    others=$((SLURM_JOB_NUM_NODES - 1))
    srun --nodes="$others" --ntasks="$others" --exclude="$head" "${start[@]}" --address="$head:6379" &
  fi

  # The copy lies beside the config, since its paths start there.
  folder=$(dirname "$config")
  served=$(mktemp --tmpdir="$folder" --suffix=.yaml .served-XXXXXX)
  trap 'rm -f "$served" "$shared/url"' EXIT
  {
    cat "$config"
    printf '\nlisten: 0.0.0.0:8815\ntls_certificate: %s\ntls_key: %s\n' "$shared/$head.crt" "$shared/$head.key"
  } >"$served"
  for try in {1..60}; do
    ray status --address="$head:6379" >/dev/null 2>&1 && break
    [ "$try" -lt 60 ] && sleep 2
  done
  printed=$(SHARDLOADER_SERVICE_TOKEN=$(<"$shared/token") loader serve "$served" --address="$head:6379" --wait=120)
  echo "$printed"
  # The certificate is for the head's name, and the printed URL has its address.
  echo "grpc+tls://$head:8815/${printed##*/}" >"$shared/url"
  wait "$head_step"
}

train() {
  until [ -s "$shared/url" ]; do sleep 2; done
  LOADER_URL=$(<"$shared/url") SHARDLOADER_SERVICE_TOKEN=$(<"$shared/token")
  local address=${LOADER_URL#*//}
  export LOADER_URL SHARDLOADER_SERVICE_TOKEN LOADER_CA=$shared/${address%%:*}.crt
  srun "$@"
}

case "${1:-}" in
  serve | train) "$@" ;;
  *) echo "usage: sbatch [OPTIONS] $0 serve CONFIG | train COMMAND..." >&2 && exit 2 ;;
esac
