#!/usr/bin/env bash
# Runs a command on Kubernetes as a JobSet, with a pod for each host.
#
#   launch/jobset.sh [--dry-run | --print] --name NAME --image IMAGE [OPTION...] [--] COMMAND...
#
#   --print                  prints the manifest, in place of applying it
#   --hosts N                default 1
#   --gpus N                 GPUs for each host
#   --tpu TYPE               GKE's name for the TPU, such as tpu-v5-lite-podslice
#   --topology SHAPE         the TPU slice, such as 4x4
#   --chips N                TPU chips on each host (default 4); the hosts follow from this and the topology
#   --claim NAME             a volume claim that all hosts can write, mounted at /data
#   --service-account NAME   the pods' account, for buckets
#   --grace SECONDS          time to save after SIGTERM (default 300)
#   --retries N              how often a job that dies is restarted (default 10)
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"

print='' name='' image='' hosts='' gpus='' tpu='' topology='' chips=4 claim='' account=default grace=300 retries=10
while [[ ${1-} == -* ]]; do
  case $1 in
    --name | --image | --tpu | --topology | --claim) need_value "$1" "${2-}"; printf -v "${1#--}" %s "$2"; shift ;;
    --hosts | --gpus | --chips | --grace) need_number "$1" "${2-}"; printf -v "${1#--}" %s "$2"; shift ;;
    --retries) need_number "$1" "${2-}" 0; retries=$2; shift ;;
    --service-account) need_value "$1" "${2-}"; account=$2; shift ;;
    --print) print=1 ;;
    --) shift; break ;;
    *) common_option "$1" ;;
  esac
  shift
done
(($#)) || die "no command given; see --help"
need_name "$name"
((${#name} <= 40)) || die "the name is part of each pod's, so it can have 40 characters at most"
need_value --image "$image"
if [[ $tpu$topology ]]; then
  need_value --tpu "$tpu"
  [[ $topology =~ ^[1-9][0-9]*(x[1-9][0-9]*){1,2}$ ]] || die "--topology needs a shape, such as 4x4"
  [[ ! $hosts$gpus ]] || die "--tpu goes with neither --hosts nor --gpus"
  total=$((${topology//x/*}))
  ((total % chips == 0)) || die "$topology cannot be divided into hosts of $chips chips; set --chips"
  hosts=$((total / chips))
fi

# Prints a double-quoted YAML string, on one line.
string() {
  local text=$1 code raw escape slash=\\ LC_ALL=C
  text=${text//"$slash"/"$slash$slash"}
  text=${text//\"/"$slash"\"}
  for code in {1..31} 127; do
    printf -v escape '\\x%02x' "$code"
    printf -v raw %b "$escape"
    text=${text//"$raw"/"$escape"}
  done
  text=${text//$'\xc2\x85'/"$slash"N} # YAML takes these three for line breaks
  text=${text//$'\xe2\x80\xa8'/"$slash"L}
  text=${text//$'\xe2\x80\xa9'/"$slash"P}
  printf '"%s"' "$text"
}

words='' dollar='$' limits='' selector='' annotations='' mounts='' volumes=''
for word; do
  word=${word//"$dollar"/"$dollar$dollar"} # or Kubernetes would expand $(NAME)
  words+=${words:+, }$(string "$word")
done
if [[ $gpus ]]; then limits="nvidia.com/gpu: $gpus"; fi
if [[ $claim ]]; then
  mounts=', {name: data, mountPath: /data}'
  volumes=", {name: data, persistentVolumeClaim: {claimName: $(string "$claim")}}"
fi
if [[ $tpu ]]; then # GKE tells each pod its place in the slice
  limits="google.com/tpu: $chips" place=' []'
  selector="cloud.google.com/gke-tpu-accelerator: $(string "$tpu"), cloud.google.com/gke-tpu-topology: \"$topology\""
  annotations='alpha.jobset.sigs.k8s.io/exclusive-topology: cloud.google.com/gke-nodepool'
else
  place="
                    - {name: PLM_COORDINATOR, value: \"$name-host-0-0.$name:8476\"}
                    - {name: PLM_HOSTS, value: \"${hosts:=1}\"}
                    - name: PLM_HOST
                      valueFrom:
                        fieldRef:
                          fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']"
fi

manifest="\
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: \"$name\"
  annotations: {$annotations}
spec:
  network: {enableDNSHostnames: true, publishNotReadyAddresses: true}
  failurePolicy:
    maxRestarts: $retries
    restartStrategy: BlockingRecreate
    rules:
      - {name: final, action: FailJobSet, onJobFailureReasons: [PodFailurePolicy]}
  replicatedJobs:
    - name: host
      replicas: 1
      template:
        spec:
          completionMode: Indexed
          completions: $hosts
          parallelism: $hosts
          backoffLimit: 0
          podFailurePolicy:
            rules:
              # Evicted pods, and those that saved and stopped, are replaced without being counted.
              - {action: Ignore, onPodConditions: [{type: DisruptionTarget, status: \"True\"}]}
              - {action: Ignore, onExitCodes: {containerName: plm, operator: In, values: [130]}}
              - {action: FailJob, onExitCodes: {containerName: plm, operator: In, values: [1, 2]}}
          template:
            spec:
              restartPolicy: Never
              terminationGracePeriodSeconds: $grace
              serviceAccountName: $(string "$account")
              nodeSelector: {$selector}
              volumes: [{name: shm, emptyDir: {medium: Memory}}$volumes]
              containers:
                - name: plm
                  image: $(string "$image")
                  command: [$words]
                  resources: {limits: {$limits}}
                  volumeMounts: [{name: shm, mountPath: /dev/shm}$mounts]
                  env:$place"

if [[ $print ]]; then
  printf '%s\n' "$manifest"
elif [[ $dry_run ]]; then
  printf '%s\n' "kubectl apply --filename - <<'MANIFEST'" "$manifest" MANIFEST
else
  kubectl apply --filename - <<<"$manifest"
fi
