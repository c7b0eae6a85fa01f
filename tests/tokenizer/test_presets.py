import pytest
from pydantic import ValidationError

from policies.hosts import Endpoint
from tokenizer.config import SecretConfig
from tokenizer.placeholders import Placeholders
from tokenizer.store import SecretStore


def secret(**keys):
    return SecretConfig.model_validate({"source": "env:REAL", **keys})


@pytest.mark.parametrize(
    ("preset", "variable", "prefix", "host", "headers"),
    [
        (
            "anthropic",
            "ANTHROPIC_API_KEY",
            "sk-ant-",
            "api.anthropic.com",
            "Authorization x-api-key",
        ),
        ("github", "GITHUB_TOKEN", "ghp_", "api.github.com", "Authorization"),
        ("gitlab", "GITLAB_TOKEN", "glpat-", "gitlab.com", "PRIVATE-TOKEN"),
        ("openai", "OPENAI_API_KEY", "sk-", "api.openai.com", "Authorization"),
        ("slack", "SLACK_BOT_TOKEN", "xoxb-", "slack.com", "Authorization"),
        ("stripe", "STRIPE_API_KEY", "sk_test_", "api.stripe.com", "Authorization"),
    ],
)
async def test_a_preset_and_a_source_are_enough(preset, variable, prefix, host, headers):
    store = SecretStore({"key": secret(preset=preset)}, {"REAL": "sk_test_" + "aB3" * 8})
    await (placeholders := Placeholders(store)).issue(["key"])
    placeholder = placeholders.environment()[variable]
    sent = [(name.encode(), placeholder.encode()) for name in headers.split()]

    found = placeholders.find(Endpoint(host, 443), sent, b"")

    assert placeholder.startswith(prefix)
    assert (list(found.headers), found.misused, found.foreign) == (sent, (), False)
    assert placeholders.find(Endpoint("example.com", 443), sent, b"").misused == ("key",)


def test_the_aws_preset_signs():
    aws = secret(preset="aws")
    assert (aws.kind, aws.env) == ("aws", "AWS_ACCESS_KEY_ID")
    assert aws.is_bound_to(Endpoint("bucket.s3.eu-west-1.amazonaws.com", 443))


def test_a_written_key_replaces_the_presets():
    assert secret(preset="gitlab", hosts="git.example.com").hosts == ("git.example.com",)


def test_an_unknown_preset_lists_the_known():
    with pytest.raises(ValidationError, match="anthropic, aws, github"):
        secret(preset="githb")
