#!/usr/bin/env bash
# Applies deploy/kubernetes to a real API server and its controllers, in a network namespace. There
# is no node, so no pod runs; this script reports the states of pods as a kubelet would. Needs etcd,
# kube-apiserver, kube-controller-manager and kubectl, such as conda-forge's etcd, kubernetes-server
# and kubernetes-client.
if [[ ${1:-} != --inside ]]; then
    exec unshare --map-root-user --net --pid --fork --kill-child "$0" --inside
fi
# shellcheck source=tests/deploy/common.sh
source "$(dirname "$0")/common.sh"

folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
cp deploy/kubernetes/*.yaml "$folder"
cd "$folder"
export KUBECONFIG=$folder/config KUBECACHEDIR=$folder/cache

ip link set lo up
token=$(openssl rand -hex 16)
echo "$token,admin,1,system:masters" >tokens
openssl genrsa -out accounts.key 2048
etcd --data-dir etcd &>etcd.log &
kube-apiserver --etcd-servers=http://127.0.0.1:2379 --cert-dir=certs --token-auth-file=tokens \
    --bind-address=127.0.0.1 --advertise-address=10.0.0.1 --endpoint-reconciler-type=none \
    --service-account-key-file=accounts.key --service-account-signing-key-file=accounts.key \
    --service-account-issuer=test --service-cluster-ip-range=10.1.0.0/24 &>apiserver.log &
{
    kubectl config set-cluster test --server=https://127.0.0.1:6443 --insecure-skip-tls-verify
    kubectl config set-credentials test --token="$token"
    kubectl config set-context test --cluster=test --user=test
    kubectl config use-context test
} >/dev/null
await kubectl get --raw /readyz
kube-controller-manager --kubeconfig="$KUBECONFIG" --leader-elect=false --secure-port=0 \
    --controllers=statefulset,job,serviceaccount,disruption &>controllers.log &
await kubectl get serviceaccount default
kubectl label namespace default pod-security.kubernetes.io/{enforce,warn}=restricted

# has TEXT KIND JSONPATH [FLAG...]
has() {
    [[ $(kubectl get "$2" -o "jsonpath=$3" "${@:4}") == "$1" ]]
}

waiting_workers=(-l job-name=psd-workers --field-selector=status.phase=Pending)

shards=(-l app.kubernetes.io/component=shard)

# set_ready POD True|False
set_ready() {
    kubectl patch pod "$1" --subresource=status --type=merge \
        -p '{"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "'"$2"'"}]}}'
}

evict() {
    kubectl create --raw "/api/v1/namespaces/default/pods/$1/eviction" -f - \
        <<<'{"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "'"$1"'"}}'
}

end_a_worker() {
    local pod container='"name": "worker", "image": "", "imageID": "", "ready": false'
    pod=$(kubectl get pods "${waiting_workers[@]}" -o 'jsonpath={.items[0].metadata.name}')
    kubectl patch pod "$pod" --subresource=status --type=merge -p '{"status": {"phase": "Failed",
        "containerStatuses": [{'"$container"', "state": {"terminated": {"exitCode": '"$1"'}}}]}}'
}

echo "== Nothing is applied without a secret"
kubectl apply -k . && exit 1
has '' statefulsets '{.items[*].metadata.name}'

echo "== With one, the restricted security standard admits every pod"
(umask 077; head -c 32 /dev/urandom | base64 >secret)
kubectl apply -k . --validate=strict --warnings-as-errors
await has 'psd-0 psd-1 psd-2' pods '{.items[*].metadata.name}' "${shards[@]}"
await has 'Pending Pending' pods '{.items[*].status.phase}' "${waiting_workers[@]}"
kubectl get secret "$(kubectl get pod psd-0 -o 'jsonpath={.spec.volumes[*].secret.secretName}')"
kubectl get pods,persistentvolumeclaims

echo "== A shard is evicted only while all are ready"
for pod in psd-0 psd-1 psd-2; do set_ready "$pod" True; done
await has 1 pdb/psd '{.status.disruptionsAllowed}'
evict psd-1
await has 'Running Pending Running' pods '{.items[*].status.phase}' "${shards[@]}"
evict psd-0 && exit 1
set_ready psd-1 True

echo "== A restart takes the next shard only when the last is ready"
kubectl rollout restart statefulset/psd
for turn in '2 Running Running Pending' '1 Running Pending Running' '0 Pending Running Running'; do
    await has "${turn:2}" pods '{.items[*].status.phase}' "${shards[@]}"
    set_ready "psd-${turn::1}" False
    sleep 2 # in which the controller must do nothing
    has 'Running Running Running' pods '{.items[*].status.phase}' "${shards[@]}"
    set_ready "psd-${turn::1}" True
done
kubectl rollout status statefulset/psd --timeout=60s

echo "== Scaling replaces no shard that stays"
before=$(kubectl get pods "${shards[@]}" -o 'jsonpath={.items[*].metadata.uid}')
kubectl scale statefulset/psd --replicas=5
await has 'psd-0 psd-1 psd-2 psd-3 psd-4' pods '{.items[*].metadata.name}' "${shards[@]}"
kubectl scale statefulset/psd --replicas=3
await has "$before" pods '{.items[*].metadata.uid}' "${shards[@]}"

echo "== A worker that was stopped is replaced and not counted; a wrong flag fails the job"
end_a_worker 143
await has 'Pending Pending' pods '{.items[*].status.phase}' "${waiting_workers[@]}"
has '' job/psd-workers '{.status.failed}{.status.succeeded}'
end_a_worker 2
await has PodFailurePolicy job/psd-workers '{.status.conditions[0].reason}'
kubectl delete -k . --wait=false
echo "the manifests passed under $(kube-apiserver --version)"
