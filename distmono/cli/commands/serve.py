import time
from typing import Annotated

import typer

from distmono.cli import display, options


def command(
    model: Annotated[
        str, typer.Argument(help="A model folder. Replace it to serve a new version.")
    ],
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535)] = 8000,
    pools: Annotated[
        int | None,
        typer.Option(min=1, help="Expert deployments. Default: one a leaf up to 4, else 2."),
    ] = None,
    replicas: Annotated[int, typer.Option(min=1, help="Fewest replicas of a deployment.")] = 1,
    max_replicas: Annotated[int, typer.Option(min=1, help="Most, under load.")] = 2,
    gpus: Annotated[
        float | None, typer.Option(min=0, max=1, help="GPU share a replica. Default: an even one.")
    ] = None,
    allow_anonymous: Annotated[
        bool, typer.Option("--allow-anonymous", help="Answer other machines without a token.")
    ] = False,
    address: options.Address = None,
) -> None:
    """Serve predictions and solves over HTTP. DISTMONO_TOKEN, if set, guards the routes.

    \b
    Example:
      distmono serve runs/darcy/model --port 8000
    """
    display.note("Starting the service...")
    from distmono.serving.lifetime import running

    settings = {
        "model": model,
        "pools": pools,
        "replicas": replicas,
        "max_replicas": max_replicas,
        "gpus": gpus,
        "allow_anonymous": allow_anonymous,
    }
    with running(settings, host, port, address) as url:
        display.say(f"Serving at {url}; the routes are described at {url}/docs. Ctrl-C stops it.")
        try:
            while True:
                time.sleep(3600)
        except KeyboardInterrupt:
            display.note("Stopping...")
