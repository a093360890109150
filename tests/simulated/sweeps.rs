//! Many runs of one command: side by side, resumed, and with confidence intervals.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::Stdio;

use rustix::process::{Pid, Signal, kill_process};

use crate::support::{command, number, xorfabric};
use crate::{scenario, scenario_with};

const SMALL: &str = "duration = '100ms'
topology = { kind = 'torus', dims = [3, 3] }
traffic = [{ name = '=t', pattern = 'uniform', load = 0.5, flows = { size = '20kB' } }, { name = 'p', from = 'h0', to = 'h1', rate = '1M' }]";

#[test]
fn seeds_give_students_interval_and_the_cores_change_no_byte() {
    let (_folder, file) = scenario(SMALL);
    let run = |flags| {
        xorfabric(&format!(
            "run {file} --sim --vary seed=1,2,3 --vary flow_control.kind=pfc,credit {flags}"
        ))
        .with_code(0)
    };
    let (alone, together) = (run("--json --jobs 1"), run("--json --jobs 4"));
    assert!(alone.stdout == together.stdout);

    let (result, path) = (alone.json(), "traffic.=t.flows.slowdown.p99");
    let samples = [1, 3, 5].map(|index| number(&result["runs"][index], path));
    let mean = samples.iter().sum::<f64>() / 3.0;
    let margin = 4.3027
        * (samples.iter().map(|sample| (sample - mean).powi(2)).sum::<f64>() / 2.0 / 3.0).sqrt();
    let summary = &result["over_seeds"][1];
    assert_eq!(summary["varied"].to_string(), r#"{"flow_control.kind":"credit"}"#);
    for (part, expected) in [("mean", mean), ("low", mean - margin), ("high", mean + margin)] {
        assert!(
            margin > 0.01 && (number(summary, &format!("{path}.{part}")) - expected).abs() < 1e-3,
            "{part}"
        );
    }
    insta::assert_snapshot!(run("").stdout);
}

#[test]
fn an_interrupted_sweep_resumes_to_the_same_result() {
    let (folder, file) = scenario(SMALL);
    let (out, seeds) = (
        folder.path().join("out"),
        (1..=40).map(|seed| seed.to_string()).collect::<Vec<_>>().join(","),
    );
    let sweep = format!("run {file} --sim --json --vary seed={seeds}");
    let saving = format!("{sweep} --jobs 2 --out {}", out.display());

    let mut first = command(&saving).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(first.stderr.take().unwrap()).lines();
    assert!(lines.by_ref().any(|line| line.unwrap().contains("run 4 of 40")));
    kill_process(Pid::from_child(&first), Signal::INT).unwrap();
    assert_eq!(first.wait().unwrap().code(), Some(130));

    assert!(
        xorfabric(&format!("{saving} --set duration=99ms"))
            .with_code(2)
            .stderr
            .contains(r#"`duration` was "100ms", and is now "99ms""#)
    );
    let second = xorfabric(&saving).with_code(0);
    assert!(
        second.stderr.contains("resuming") && second.stderr.matches(" of 40 seed=").count() < 40,
        "{}",
        second.stderr
    );
    let whole = xorfabric(&sweep).with_code(0).stdout;
    assert!(
        second.stdout == whole && fs::read_to_string(out.join("result.json")).unwrap() == whole
    );
    assert_eq!(
        fs::read_dir(&out).unwrap().count(),
        2 * 40 + ["result.json", "report.html", "plots", ".xorfabric-files.json"].len()
    );
    assert!(
        fs::read_to_string(out.join("result.seed=1.flows.csv"))
            .unwrap()
            .lines()
            .skip(1)
            .all(|row| row.starts_with("'=t,h"))
    );

    fs::remove_file(out.join("result.seed=2.fct.txt")).unwrap();
    assert!(xorfabric(&saving).with_code(0).stderr.contains("has 39 of 40 runs"));
    assert_eq!(fs::read_dir(&out).unwrap().count(), 84);

    assert!(xorfabric(&saving).with_code(2).stderr.contains("has all these runs"));
    xorfabric(&format!("run {file} --sim --force --out {}", out.display())).with_code(0);
    assert_eq!(fs::read_dir(&out).unwrap().count(), 2 + 4);
}

#[test]
fn a_sweep_resumes_after_its_comments_change_but_not_after_its_data_does() {
    let text = SMALL.replace("size = '20kB'", "cdf = 'sizes.txt'");
    let (folder, file) = scenario_with(&text, &[("sizes.txt", "1000 0\n90000 100\n")]);
    let sizes = folder.path().join("sizes.txt");
    let out = folder.path().join("out");
    let sweep =
        |seeds| xorfabric(&format!("run {file} --sim --vary seed={seeds} --out {}", out.display()));
    sweep("1..2").with_code(0);
    fs::write(&file, format!("# A note.\n\n{text}")).unwrap();
    fs::write(&sizes, "# Another.\r\n1000\t0\r\n90000\t100\r\n").unwrap();
    assert!(sweep("1..3").with_code(0).stderr.contains("has 2 of 3 runs"));

    fs::write(&sizes, "1000 0\n80000 100\n").unwrap();
    let refusal = sweep("1..4").with_code(2).stderr;
    assert!(refusal.contains(r#"the file "sizes.txt" has changed"#), "{refusal}");
}

#[test]
fn a_file_that_changes_during_a_sweep_changes_no_run() {
    let text = SMALL.replace("size = '20kB'", "cdf = 'sizes.txt'");
    let (folder, file) = scenario_with(&text, &[("sizes.txt", "0 0\n60000 1")]);
    let sweep = format!("run {file} --sim --json --jobs 1 --vary seed=1,2,3,4,5,6");
    let undisturbed = xorfabric(&sweep).with_code(0).stdout;

    let mut run = command(&sweep).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(run.stderr.take().unwrap()).lines();
    assert!(lines.by_ref().any(|line| line.unwrap().contains("run 1 of 6")));
    fs::write(folder.path().join("sizes.txt"), "0 0\n90000 1").unwrap();
    assert!(run.wait_with_output().unwrap().stdout == undisturbed.as_bytes());
}

#[test]
fn the_table_over_seeds_keeps_sizes_of_which_no_flow_finished() {
    let (_folder, file) = scenario(SMALL);
    let keys =
        "--set traffic=[{name='t',from='h0',to='h1',flows={size='1GB'}}] --set drain_timeout=1ms";
    let said = xorfabric(&format!("run {file} --sim --vary seed=1,2 {keys}")).with_code(0).stdout;
    let row = said.lines().find(|line| line.contains("p99 slowdown, all")).expect(&said);
    assert!(row.replace(' ', "").ends_with("|2|-|-|2|"), "{row}");
}

#[test]
fn a_repeated_seed_cannot_narrow_the_interval() {
    let (_folder, file) = scenario(SMALL);
    let stderr = xorfabric(&format!("run {file} --sim --vary seed=1,2,1")).with_code(2).stderr;
    assert!(stderr.contains("two runs have the same values"), "{stderr}");
}
