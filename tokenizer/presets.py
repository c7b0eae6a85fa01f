"""Ready-made definitions of secrets, so that `preset:` and `source:` are all that one needs."""

from typing import Any

PRESETS: dict[str, dict[str, Any]] = {
    "anthropic": {
        "env": "ANTHROPIC_API_KEY",
        "hosts": ["api.anthropic.com"],
        "headers": ["Authorization", "X-Api-Key"],  # its SDK sends both
        "shape": {"prefix": "sk-ant-api03-", "length": 108},
    },
    "aws": {"kind": "aws", "hosts": ["*.amazonaws.com"]},
    "github": {
        "env": "GITHUB_TOKEN",
        "hosts": [
            "api.github.com",
            "github.com",
            "uploads.github.com",
            "raw.githubusercontent.com",
        ],
        "git": True,
        "shape": {"prefix": "ghp_", "length": 40},
    },
    "gitlab": {
        "env": "GITLAB_TOKEN",
        "hosts": ["gitlab.com"],
        "headers": ["Authorization", "Private-Token"],
        "git": True,
        "shape": {"prefix": "glpat-", "length": 26},
    },
    "openai": {
        "env": "OPENAI_API_KEY",
        "hosts": ["api.openai.com"],
        "shape": {"prefix": "sk-proj-", "length": 164},
    },
    "slack": {
        "env": "SLACK_BOT_TOKEN",
        "hosts": ["slack.com", "www.slack.com", "files.slack.com"],
        "shape": {"prefix": "xoxb-", "length": 57},
    },
    # Programs tell test mode from live mode by the key's prefix, so the shape is the value's own.
    "stripe": {
        "env": "STRIPE_API_KEY",
        "hosts": ["api.stripe.com", "files.stripe.com", "connect.stripe.com"],
    },
}


def apply_preset(data: dict[str, Any]) -> dict[str, Any]:
    """A key that is written replaces the preset's whole. Raises `ValueError`."""
    if "preset" not in data:
        return data
    written = dict(data)
    name = str(written.pop("preset")).strip().lower()
    if name not in PRESETS:
        raise ValueError(f"a preset is one of {', '.join(sorted(PRESETS))}")
    return PRESETS[name] | written
