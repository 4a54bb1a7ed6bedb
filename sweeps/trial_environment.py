"""The environment variables that give a trial the same settings as the command that started the sweep."""

import os
from pathlib import Path

from distill.config import WandbConfig
from shards.errors import UserError

# Ray shows these in process lists and logs, so none may hold a secret.
FORWARDED_VARIABLES = (
    "DISTILL_CACHE",
    "DISTILL_COLLECTIVE_TIMEOUT",
    "DISTILL_PLUGINS",
    "HF_ENDPOINT",
    "HF_HOME",
    "HF_HUB_OFFLINE",
    "AWS_ENDPOINT_URL",
    "AWS_ENDPOINT_URL_S3",
    "AWS_DEFAULT_REGION",
    "WANDB_MODE",
)


def get_worker_variables(include_home: bool) -> dict[str, str]:
    """Return the variables with which Ray starts a worker. `include_home` undoes the private HOME of its daemons."""
    variables = {name: os.environ[name] for name in FORWARDED_VARIABLES if name in os.environ}
    if include_home:
        variables["HOME"] = os.path.expanduser("~")  # noqa: PTH111 (Path.home raises for a user without a home)
    return variables


def resolve_wandb_variables(config: WandbConfig) -> dict[str, str]:
    """Return this process's W&B server, entity and project, with the API key if trials log online.

    They come from W&B's settings files, `.netrc` and the environment, which another cluster's nodes do not share.
    """
    mode = config.mode or os.environ.get("WANDB_MODE", "offline")
    if mode in ("off", "disabled"):
        return {}
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb
    from wandb.sdk.lib.wbauth import read_netrc_auth

    # `wandb.setup` reads the same sources, but starts a service and changes the settings of the calling program.
    settings_file = Path(os.environ.get("WANDB_CONFIG_DIR") or "~/.config/wandb", "settings")
    settings = wandb.Settings(settings_system=str(settings_file), quiet=True)
    settings.update_from_system_settings()
    settings.update_from_env_vars(dict(os.environ))
    variables = {
        "WANDB_BASE_URL": settings.base_url,
        "WANDB_ENTITY": settings.entity,
        "WANDB_PROJECT": settings.project,
    }
    if mode == "online":
        try:
            variables["WANDB_API_KEY"] = settings.api_key or read_netrc_auth(host=settings.base_url)
        except wandb.errors.AuthenticationError as error:
            raise UserError(
                f"The W&B API key for {settings.base_url} is invalid ({error}). Run `wandb login`."
            ) from None
    return {name: value for name, value in variables.items() if value}
