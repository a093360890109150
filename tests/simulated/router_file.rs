//! Mistakes in a router file. They are found before any interface is touched.

use crate::scenario;
use crate::support::xorfabric;

const FILE: &str = r#"backend = "af_xdp"
cpus = []

[[port]]
interface = "absent0"
address = "198.18.0.1/24"
rate = "10Gbit"

[[port]]
interface = "absent1"
address = ["198.18.1.1/24", "2001:2:1::1/64"]
int = "sink"

[[route]]
to = "198.19.0.0/16"
via = "198.18.1.2"

[[neighbor]]
address = "198.18.1.3"
mac = "02:00:00:00:00:02"

[flow_control]
kind = "pfc"
xoff = "90kB"
"#;

/// The error must point at the line on which `right` starts.
#[track_caller]
fn assert_refused(right: &str, wrong: &str, expected: &str) {
    let line = FILE[..FILE.find(right).unwrap()].matches('\n').count() + 1;
    let (_folder, file) = scenario(&FILE.replacen(right, wrong, 1));
    let ended = xorfabric(&format!("router --config {file}")).with_code(2);
    assert!(ended.stdout.is_empty());
    for part in [&format!("mine.toml:{line}:"), expected, "help:"] {
        assert!(ended.stderr.contains(part), "no {part:?} in:\n{}", ended.stderr);
    }
}

#[test]
fn each_mistake_has_its_line_its_cause_and_a_remedy() {
    assert_refused("absent0", "absent0", "interface `absent0`");
    assert_refused("absent1", "absent0", "listed twice");
    assert_refused("xoff = \"90kB\"", "xoff = 90.000", "thousands");
    assert_refused("af_xdp", "afxdp", "did you mean `af_xdp`?");
    assert_refused("cpus = []", "cpus = [9999]", "cannot run on core 9999");
    assert_refused("cpus = []", "cpus = 1", "[brackets]");
    assert_refused("cpus = []", "format = 2", "reads format 1");
    assert_refused("cpus = []", "ring = 1000", "a power of two");
    assert_refused("rate = \"10Gbit\"", "cpus = [0]", "belongs at the top");
    assert_refused("10Gbit", "1bit", "too slow");
    assert_refused("198.18.0.1/24", "198.18.0.1", "with a prefix length");
    assert_refused("198.18.0.1/24", "198.18.0.1/33", "with a prefix length");
    assert_refused("198.18.0.1/24", "198.018.0.1/24", "with a prefix length");
    assert_refused("198.18.0.1/24", "198.18.0.0/24", "its whole network");
    assert_refused("198.18.0.1/24", "224.0.0.1/24", "no single host");
    assert_refused("198.18.1.1/24", "198.18.0.9/24", "absent0 has");
    assert_refused("sink", "snk", "did you mean `sink`?");
    assert_refused("198.19.0.0/16", "198.19.0.1/16", "did you mean \"198.19.0.0/16\"?");
    assert_refused("198.19.0.0/16", "198.18.1.0/24", "a port's own");
    assert_refused("via = ", "vai = ", "did you mean `via`?");
    assert_refused("\"198.18.1.2\"", "[]", "the list is empty");
    assert_refused("198.18.1.2", "198.18.7.2", "in the network of no port");
    assert_refused("198.18.1.2", "198.18.1.255", "its whole network");
    assert_refused("198.18.1.2", "198.18.1.1", "own address");
    assert_refused("198.18.1.2", "198.18.1.2/24", "without a prefix length");
    assert_refused("198.18.1.2", "2001:2:1::2", "different versions");
    assert_refused("198.18.1.2", "fe80::2", "add `interface");
    assert_refused("02:00:00:00:00:02", "02:00:00:00:00", "not the MAC");
    assert_refused("02:00:00:00:00:02", "ff:ff:ff:ff:ff:ff", "not the MAC");
    assert_refused("[flow_control]\nkind = \"pfc\"", "[flow_control]", "add `kind = \"pfc\"`");
    assert_refused("xoff = \"90kB\"", "xon = \"9MB\"", "must be below xoff");
}

#[test]
fn a_missing_or_empty_file_is_refused() {
    let (folder, empty) = scenario("");
    assert!(
        xorfabric(&format!("router --config {empty}")).with_code(2).stderr.contains("[[port]]")
    );
    let missing = format!("router --config {}/none.toml", folder.path().display());
    assert!(xorfabric(&missing).with_code(2).stderr.contains("cannot read"));
}
