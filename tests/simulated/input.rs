//! Bad input: exit code 2, the place, the cause and a remedy.

use crate::scenario;
use crate::support::xorfabric;

/// Checks the hot spot with one piece of text replaced. The error must point at that piece's line.
#[track_caller]
fn assert_refused(right: &str, wrong: &str, expected: &str) {
    let text = xorfabric("examples hotspot").stdout;
    let line = text[..text.find(right).unwrap()].lines().count() + 1;
    let (_folder, file) = scenario(&text.replacen(right, wrong, 1));
    for verb in ["check", "run --sim --json"] {
        let ended = xorfabric(&format!("{verb} {file}")).with_code(2);
        assert!(ended.stdout.is_empty());
        for part in [&format!("mine.toml:{line}:"), expected, "help:"] {
            assert!(ended.stderr.contains(part), "no {part:?} in:\n{}", ended.stderr);
        }
    }
}

#[test]
fn a_misspelt_word_gets_a_suggestion() {
    assert_refused("duration = ", "durtion = ", "did you mean `duration`?");
    assert_refused("xoff = ", "x_off = ", "did you mean `xoff`?");
    assert_refused("[telemetry]", "[telemtry]", "did you mean `telemetry`?");
    assert_refused("arrivals = ", "arrival = ", "did you mean `arrivals`?");
    assert_refused("arrivals = \"poisson\"", "arrivals = \"Poison\"", "did you mean `poisson`?");
    assert_refused("kind = \"torus\"", "kind = \"tours\"", "did you mean `torus`?");
    assert_refused("algorithm = \"dor\"", "algorithm = \"DOR\"", "did you mean `dor`?");
    assert_refused("to = \"h12\"", "to = \"h122\"", "did you mean `h12`?");
    assert_refused("to = \"h12\"", "to = [\"h4\", \"host12\"]", "did you mean `h12`?");
    assert_refused("to = \"h12\"", "to = \"r12\"", "did you mean `h12`?");
}

#[test]
fn a_bad_value_is_explained() {
    assert_refused("rate = \"100Mbit\"", "rate = 100Mbit", "a value with a unit is a string");
    assert_refused("rate = \"100Mbit\"", "rate = \"100MB/s\"", "counts bytes");
    assert_refused("rate = \"2Mbit\"", "rate = -2", "negative");
    assert_refused("rate = \"2Mbit\"", "load = nan", "above 0");
    assert_refused("duration = \"3s\"", "duration = 3", "has no unit");
    assert_refused("duration = \"3s\"", "format = 2", "reads format 1");
    assert_refused("warmup = \"300ms\"", "warmup = \"3s\"", "leaves nothing");
    assert_refused("dims = [5, 5]", "dims = [100000, 100000]", "limit of 4096 routers");
    assert_refused("dims = [5, 5]", "dims = \"5x5\"", "[brackets]");
    assert_refused("xon = \"48kB\"", "xon = \"100kB\"", "must be below xoff");
    assert_refused("size = 128", "size = 9000", "46 to 1500");
    assert_refused("size = 128", "class = 8", "0 to 7");
    assert_refused("size = 128", "seed = 3", "belongs at the top");
    assert_refused("from = \"h3\"", "from = \"h1,h15\"", "write a range as");
    assert_refused("name = \"east\"", "name = \"west\"", "a name of its own");
    assert_refused("int = true", "int = \"yes\"", "`true` or `false`");
    assert_refused("[[traffic]]\nname = \"east\"", "[[traffic]]", "`name` is missing");
}

#[test]
fn a_bad_flag_is_blamed_rather_than_the_file() {
    for (flags, expected) in [
        ("--set topology.rat=1G", "did you mean `rate`?"),
        ("--set topolgy.rate=1G", "did you mean `topology`?"),
        ("--set traffic.victm.rate=1M", "did you mean `victim`?"),
        ("--set traffic.victim.to=h99", "h0 to h24"),
        ("--set coding.drain", "KEY=VALUE"),
        ("--set flow_control.classes=[0,1,2,3,4]", "802.1Q has 8"),
        ("--vary coding.drain=off,xr", "did you mean `xor`?"),
        ("--vary seed=1,,2", "empty"),
    ] {
        let stderr = xorfabric(&format!("run hotspot --sim {flags}")).with_code(2).stderr;
        assert!(stderr.contains(expected) && stderr.contains(&flags[..10]), "{flags}:\n{stderr}");
        assert!(
            !stderr.contains("hotspot.toml") && !stderr.contains("run 1 of"),
            "{flags}:\n{stderr}"
        );
    }
}

#[test]
fn a_setting_that_does_nothing_is_warned_of() {
    for (set, expected) in [
        ("flow_control.buffer=10kB", "flow_control.buffer has no effect"),
        ("topology.delay=5ms --set coding.drain=xor", "coding will react too late"),
        ("topology.k=4", "topology.k has no meaning"),
        ("traffic.victim.rate=5", "`victim` may send nothing"),
        ("traffic.victim.start=9s", "`victim` sends nothing"),
    ] {
        let stderr = xorfabric(&format!("check hotspot --set {set}")).with_code(0).stderr;
        assert!(stderr.starts_with("warning: ") && stderr.contains(expected), "{set}: {stderr}");
    }
}

#[test]
fn what_is_no_scenario_is_refused() {
    assert!(xorfabric("check hotspt").with_code(2).stderr.contains("did you mean `hotspot`?"));
    assert!(xorfabric("check /dev/zero").with_code(2).stderr.contains("larger than the limit"));
    assert!(xorfabric("check /dev/null").with_code(2).stderr.contains("topology.kind"));
    xorfabric("check /").with_code(2);
    xorfabric("demo --sim --set coding.drain=xor").with_code(2);
    xorfabric("down ../netns").with_code(2);

    let (_folder, file) = scenario("");
    std::fs::write(&file, b"seed = 1\n# caf\xe9\n").unwrap();
    assert!(
        xorfabric(&format!("check {file}"))
            .with_code(2)
            .stderr
            .contains("mine.toml:2: this is not UTF-8")
    );
}

#[test]
fn a_point_that_may_separate_thousands_is_refused_in_sizes_and_rates_only() {
    assert_refused("size = 128", "size = 200.000", "`200000`");
    assert_refused("size = 128", "size = \"200.000\"", "200 or 200000");
    assert_refused("xoff = \"96kB\"", "xoff = \"96.000 B\"", "96 or 96000");
    assert_refused("rate = \"2Mbit\"", "rate = 500.000", "thousands");
    for set in [
        "traffic.victim.size=200.000",
        "traffic=[{name='a',from='h0',to='h1',flows={size=200.000}}]",
    ] {
        let stderr = xorfabric(&format!("check hotspot --set {set}")).with_code(2).stderr;
        assert!(stderr.contains("thousands") && stderr.contains("--set traffic"), "{stderr}");
    }
    for set in
        ["traffic.victim.size=200.0", "traffic.victim.load=1.000", "traffic.victim.rate=1.500M"]
    {
        xorfabric(&format!("check hotspot --set {set}")).with_code(0);
    }
}
