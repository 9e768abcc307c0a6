# One runtime with its own store. docs/guide-production.md has the steps.
name: keel

services:
  keel:
    image: keel:local
    restart: unless-stopped
    ports:
      - 127.0.0.1:8420:8420
    # The keys of your models. The file is outside the project, where no agent can read it.
    env_file:
      - path: .env
        required: false
    environment:
      KEEL_PUBLIC_URL: ${KEEL_PUBLIC_URL:-http://127.0.0.1:8420}
    volumes:
      - ./project:/srv/keel:ro
      - data:/var/lib/keel
    # Longer than the image's KEEL_STOP_GRACE, so that a tool is not cut off while the runtime waits for it.
    stop_grace_period: 60s
    init: true
    read_only: true
    tmpfs:
      - /tmp:exec
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

volumes:
  data:
