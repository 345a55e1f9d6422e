import pytest

CONTEXT = {"env": "dev", "environments": {"dev": {}, "prod": {"tracing": True}}}


@pytest.fixture
def settings():
    from shardgate_infra import settings  # Starts Node, so not while tests are being collected.

    return settings


def test_an_environment_is_protected_unless_it_says_otherwise(settings):
    assert settings.load_settings(CONTEXT | {"env": "prod"}) == (
        "prod",
        settings.Settings(tracing=True),
    )
    assert settings.Settings().protect


@pytest.mark.parametrize("switch", ["false", "False", False])
def test_the_command_line_can_turn_the_aggregator_off(settings, switch):
    assert settings.load_settings(CONTEXT | {"aggregator": switch})[1].aggregator is False


def test_the_cdks_own_context_is_left_alone(settings):
    context = CONTEXT | {"@aws-cdk/core:flag": True, "acknowledged-issue-numbers": [1]}
    assert settings.load_settings(context) == ("dev", settings.Settings())


@pytest.mark.parametrize(
    ("context", "message"),
    [
        ({"env": "production"}, "unknown environment 'production'. Did you mean 'prod'?"),
        ({"env": "qa"}, "unknown environment 'qa'. Known: dev, prod"),
        ({"evn": "prod"}, "unknown context key 'evn'. Did you mean 'env'?"),
        ({"agregator": "false"}, "Did you mean 'aggregator'?"),
        ({"aggregator": "no"}, "aggregator must be true or false, not 'no'"),
        ({"tracing": "true"}, "set tracing in cdk.json"),
        ({"environments": []}, "cdk.json needs context.environments"),
        ({"environments": {"my env": {}}}, "environments.my env: env must be a name"),
    ],
)
def test_a_mistake_in_the_context_is_named(settings, context, message):
    with pytest.raises(settings.SettingsError) as error:
        settings.load_settings(CONTEXT | context)
    assert message in str(error.value)


def test_an_environment_must_be_chosen(settings):
    with pytest.raises(settings.SettingsError, match=r"-c env=dev\|prod"):
        settings.load_settings({"environments": CONTEXT["environments"]})


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"protected": True}, "unknown setting 'protected'. Did you mean 'protect'?"),
        ({"protect": "false"}, "protect must be true or false, not 'false'"),
        ({"account": 111122223333}, "account must be 12 digits, in quotes"),
        ({"region": "Ireland"}, "region must be a region such as"),
        ({"usage_retention_days": 0}, "must be a whole number from 1 to"),
        ({"usage_retention_days": True}, "must be a whole number"),
        ({"max_write_units_per_second": 1.5}, "must be a whole number"),
        ({"warm_write_units_per_second": 100}, "from 4,000 to"),
        ({"kms_key_arn": "arn:aws:kms:eu-west-1:111122223333:alias/a"}, "not an alias"),
        ({"alarm_topic_arn": "on-call"}, "the ARN of a standard SNS topic"),
        ({"alert_bus_arn": "billing"}, "the ARN of an EventBridge bus"),
        ({"permissions_boundary_name": "arn:aws:iam::111122223333:policy/b"}, "not its ARN"),
        ({"policy_namespaces": "team"}, "a list of distinct namespaces"),
        ({"policy_namespaces": ["a", "a"]}, "a list of distinct namespaces"),
        ({"policy_namespaces": ["team-*"]}, "not 'team-*'"),
        ({"tags": {"cost-centre": 7}}, "tags must be an object of strings"),
        (["protect"], "expected an object of settings"),
    ],
)
def test_a_bad_setting_is_named_whichever_environment_is_deployed(settings, values, message):
    with pytest.raises(settings.SettingsError, match=r"^cdk\.json, environments\.prod: ") as error:
        settings.load_settings({"env": "dev", "environments": {"dev": {}, "prod": values}})
    assert message in str(error.value)
