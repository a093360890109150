//! Guests that get stuck, die or cannot start.

use crate::support::{finish, number};
use crate::{lab, output, program};

#[test]
fn a_guest_that_spins_runs_out_of_memory_or_dies_is_named_and_the_rest_is_kept() {
    let Some(lab) = lab(&["ping"]) else { return };
    let traffic = program("spinner", "h1", "1ms", "echo before; awk 'BEGIN { while (1) {} }'")
        + &program("hungry", "h2", "0s", "tail /dev/zero")
        + &program(
            "deadly",
            "h3",
            "0s",
            "dd if=/dev/zero of=/proc/1/mem bs=1M count=1 seek=$((0x$(grep -m1 r-xp /proc/1/maps | cut -d- -f1))) oflag=seek_bytes; sleep 1",
        )
        + "[[traffic]]\nname = 'early'\nfrom = 'h1'\nto = 'h4'\ntransport = 'tcp'\nflows.size = 1000\n"
        + &program("fine", "h4", "2ms", "ping -c 1 h5")
        + "[[traffic]]\nname = 'load'\nfrom = 'h6'\nto = 'h1'\nload = 0.1\n";
    lab.save(&format!(
        "duration = '5ms'\nguest = {{ memory = '64MB', watchdog = '6s' }}\n{}",
        traffic
    ));
    let ended = lab.xorfabric("run s.toml --sim --json --strict").with_code(3);
    let run = &ended.json()["runs"][0];
    let failures = run["guests"]["failures"].as_array().unwrap();
    let expected = [
        ("h1", "`spinner`, was stopped by the watchdog: `awk`"),
        ("h2", "ran out of memory in `tail`"),
        ("h3", "died"),
    ];
    assert_eq!(failures.len(), 3, "{failures:?}");
    for (failure, (host, words)) in failures.iter().zip(expected) {
        assert!(
            failure["host"] == host && failure["reason"].as_str().unwrap().contains(words),
            "{failure}"
        );
        assert!(ended.stderr.contains(words), "{}", ended.stderr);
    }
    assert_eq!(run["traffic"]["spinner"]["commands"][0]["stdout"], "before\n");
    assert_eq!(run["traffic"]["fine"]["commands"][0]["exit_code"], 0);
    assert_eq!(run["traffic"]["early"]["flows"]["finished"], 1);
    assert!(number(run, "traffic.load.delivered") > 4000.0);
}

#[test]
fn what_keeps_a_guest_from_starting_is_named_with_its_remedy() {
    let Some(lab) = lab(&[]) else { return };
    lab.save(
        "traffic = [{ name = 't', from = 'h0', to = 'h1', transport = 'tcp', flows.size = 1 }]",
    );
    for (setting, code, words) in [
        ("guest.kernel=nowhere", 2, "no executable file nowhere"),
        ("guest.kernel=/bin/false", 1, "h0 did not boot"),
        ("guest.memory=1MB", 2, "cannot have 1MB"),
        ("guest.sysctl.net.nonsense=1", 2, "has no setting net.nonsense"),
        ("guest.sysctl.net.ipv4.tcp_congestion_control=none", 2, "does not accept"),
        ("guest.sysctl={'../x'=1}", 2, "is no setting"),
        ("traffic.t.congestion=vegas", 2, "dctcp"),
    ] {
        let said =
            lab.xorfabric(&format!("run s.toml --sim --set {setting}")).with_code(code).stderr;
        assert!(said.contains(words), "{setting}: {said}");
    }
}

#[test]
fn without_a_kernel_each_verb_says_how_to_get_one() {
    let Some(lab) = lab(&["make", "tar"]) else { return };
    lab.save(&program("p", "h0", "0s", "no-such-program"));
    let without = |arguments| finish(lab.command(arguments).env("XDG_CACHE_HOME", lab.path()));
    assert!(without("run s.toml --sim").with_code(2).stderr.contains("xorfabric guest build"));
    assert!(
        without("doctor --json").json()["guests"]["reason"]
            .as_str()
            .unwrap()
            .contains("xorfabric guest build")
    );
    assert_eq!(lab.xorfabric("doctor --json").json()["guests"]["works"], true);

    std::fs::create_dir(lab.path().join("old")).unwrap();
    lab.write("old/Makefile", "kernelversion:\n\t@echo 6.1.0\n");
    assert!(without("guest build --source old").with_code(2).stderr.contains("6.12 or later"));
    assert!(without("guest build --source s.toml").with_code(1).stderr.contains("tar has failed"));
    assert_eq!(std::fs::read_dir(lab.path().join("xorfabric")).unwrap().count(), 0);

    let [run] = lab.runs("");
    assert_eq!(run["traffic"]["p"]["commands"][0]["exit_code"], 127);
}

#[test]
fn output_past_the_limit_is_counted_and_not_kept() {
    let Some(lab) = lab(&[]) else { return };
    let [run] = lab.save(&program("p", "h0", "0s", "yes | head -c 20M")).runs("");
    assert_eq!(output(&run, "p").len(), 16 << 20);
    assert_eq!(run["traffic"]["p"]["commands"][0]["omitted_bytes"], 4 << 20);
}
