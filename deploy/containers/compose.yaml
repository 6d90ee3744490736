# Two shards and two workers on one machine, on the CPU: docker compose up
# The checkpoints and the secret lie in volumes, until: docker compose down --volumes

x-job: &job
  PSD_PS: shard0:50000,shard1:50000
  PSD_SECRET_FILE: /etc/psd/secret

x-confined: &confined
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-member: &member
  <<: *confined
  depends_on:
    secret: {condition: service_completed_successfully}
  restart: on-failure
  # Time for a last step and a last checkpoint.
  stop_grace_period: 60s

x-shard: &shard
  <<: *member
  build: {context: ../.., dockerfile: deploy/containers/Dockerfile, target: psd}
  command: [--checkpoint-dir=/var/lib/psd, "--metrics=:9500"]

x-worker-image: &worker-image
  context: ../..
  dockerfile: deploy/containers/Dockerfile
  target: worker-cpu

services:
  # Makes a random secret at the first start. Only containers with its volume can read it.
  secret:
    <<: *confined
    build: *worker-image
    user: "0"
    network_mode: none
    entrypoint:
      - sh
      - -ec
      - test -s /etc/psd/secret || head -c 32 /dev/urandom | base64 >/etc/psd/secret
    volumes: ["secret:/etc/psd"]

  shard0:
    <<: *shard
    environment: {<<: *job, PSD_SHARD: 0/2}
    volumes: ["secret:/etc/psd:ro", "checkpoints0:/var/lib/psd"]

  shard1:
    <<: *shard
    environment: {<<: *job, PSD_SHARD: 1/2}
    volumes: ["secret:/etc/psd:ro", "checkpoints1:/var/lib/psd"]

  worker:
    <<: *member
    build: *worker-image
    # Synthetic data. For your own, mount it and add --data.
    command: [--model=cnn, --batch-size=16, --steps=200, --threads=1]
    environment: {<<: *job, PSD_WORKERS: "2"}
    deploy: {replicas: 2}
    volumes: ["secret:/etc/psd:ro"]

volumes:
  secret:
  checkpoints0:
  checkpoints1:
