"""`shardgate plans`, and what the other commands say of plans."""


def test_a_plan_is_set_assigned_explained_and_audited(shardgate):
    shardgate("plans set pro rpm=60/minute")
    shardgate("plans set pro tpm=9k/minute rpm=90/minute -r llm")
    shardgate("plans set pro rpm=70/minute -r llm")
    listed = shardgate("plans list --json").json
    assert [(x["plan"], x["resource"], len(x["limits"])) for x in listed] == [
        ("pro", None, 1),
        ("pro", "llm", 2),
    ]
    assert "'acme' is on plan 'pro'" in shardgate("plans assign acme pro").out
    assert shardgate("entity show acme --json").json["plan"] == "pro"
    assert "plan 'pro' on the resource" in shardgate("explain acme llm").out
    assert "plan 'pro': limit rpm: 90" in shardgate("audit").out


def test_mistakes_are_named(shardgate):
    shardgate("plans set pro rpm=60/minute")
    shardgate("plans assign acme pro")
    for line, code, words in [
        ("plans assign acme", 2, "either a plan or --none"),
        ("plans assign acme por", 1, "Did you mean 'pro'"),
        ("plans delete por --yes", 1, "Did you mean 'pro'"),
        ("plans delete pro --yes", 1, "in use, such as by 'acme'"),
    ]:
        result = shardgate(line)
        assert (result.code, words in result.err) == (code, True), result.err
    assert (
        shardgate("entity delete acme --yes").code == shardgate("plans delete pro --yes").code == 0
    )


def test_a_diff_shows_plans_and_assignments(shardgate, tmp_path):
    path = tmp_path / "limits.yaml"
    path.write_text("plans: {free: , pro: {limits: {rpm: 5/minute}}}\nentities: {a: {plan: pro}}")
    lines = shardgate("apply", path).out.splitlines()
    assert {"+ plan 'free'", "+ entity 'a', plan: 'pro'"} <= set(lines)
    assert any(line.startswith("+ plan 'pro', rpm: 5") for line in lines)
    path.write_text("plans:\nentities: {a: }")
    lines = shardgate("plan --prune", path).out.splitlines()
    assert {"- plan 'free'", "- plan 'pro'", "- entity 'a', plan: 'pro'"} <= set(lines)
