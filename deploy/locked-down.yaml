# Every service extends this one.
services:
  locked-down:
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    tmpfs: ["/tmp:mode=1777"]
    restart: unless-stopped
    stop_grace_period: 1m
    logging:
      driver: json-file
      options: {max-size: 10m, max-file: "5"}
