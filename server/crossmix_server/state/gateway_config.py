"""The configuration of the nginx gateway that sites connect to."""

import os
import shutil
from pathlib import Path
from string import Template

from crossmix_common.core.errors import CrossmixError

SITE_ROUTES = {
    "activate-node": "4k",
    "deactivate-node": "4k",
    "send-node-heartbeat": "4k",
    "pull-messages": "4k",
    "pull-object": "4k",
    "confirm-message-received": "4k",
    "push-messages": "4160k",
    "push-object": "4160k",
}
"""The Fleet routes that a site can reach, and the largest request to each. None of them serves code."""

# Paths are relative to the gateway's directory, so that the home can move. Workers that nginx starts as
# `nobody` reach the socket through their working directory, and nothing else in the home.
CONFIG = Template("""\
# crossmix writes this file again whenever it starts the gateway. Set the address in coordinator.toml.
daemon off;
pid nginx.pid;
error_log stderr crit;
events { worker_connections 4096; }

http {
    access_log off;
    server_tokens off;

    # Bodies pass through memory only. nginx still requires these directories.
    proxy_request_buffering off;
    proxy_buffering off;
    proxy_buffer_size 256k;
    proxy_buffers 4 256k;
    client_body_buffer_size 256k;
    client_body_temp_path unused;
    proxy_temp_path unused;
    fastcgi_temp_path unused;
    scgi_temp_path unused;
    uwsgi_temp_path unused;

    limit_req_zone $$binary_remote_addr zone=address:4m rate=500r/s;
    limit_req_zone $$binary_remote_addr$$http_flwr_public_key zone=site:8m rate=100r/s;
    limit_conn_zone $$binary_remote_addr zone=connections:4m;
    # A site that asks too fast is slowed down. Only many requests at once are refused.
    limit_req zone=address burst=700 delay=500;
    limit_req zone=site burst=150 delay=100;
    limit_conn connections 256;
    limit_req_status 429;
    limit_conn_status 429;
    client_header_timeout 10s;
    client_body_timeout 30s;
    keepalive_timeout 120s;
    keepalive_requests 100000;

    upstream superlink {
        server unix:fleet.sock max_fails=0;
        keepalive 128;
        keepalive_requests 100000;
    }
    proxy_http_version 1.1;
    proxy_set_header Connection "";

    server {
$listen
        ssl_certificate ../../server.pem;
        ssl_certificate_key ../../server.pem;
        ssl_protocols TLSv1.2 TLSv1.3;
        ssl_ciphers ECDHE+AESGCM:ECDHE+CHACHA20;

        location / { return 404; }
$routes
    }
}
""")

ROUTE = Template("""\
        location = /v1/fleet/$route {
            limit_except POST { deny all; }
            client_max_body_size $size;
            proxy_pass http://superlink/v1/fleet/$route;
        }""")


def render_config(interfaces: list[str], port: int) -> str:
    return CONFIG.substitute(
        listen="\n".join(f"        listen {f'[{ip}]' if ':' in ip else ip}:{port} ssl;" for ip in interfaces),
        routes="\n".join(ROUTE.substitute(route=route, size=size) for route, size in SITE_ROUTES.items()),
    )


def build_command(directory: Path) -> list[str]:
    """Return the nginx command line, to be run in `directory`, which holds `nginx.conf`."""
    nginx = shutil.which("nginx", path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin"]))
    if nginx is None:
        raise CrossmixError(
            "The gateway needs nginx. Install it, for example with `apt install nginx-light`."
        )
    return [nginx, "-p", "./", "-c", str(directory / "nginx.conf")]
