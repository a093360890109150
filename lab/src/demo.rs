//! The mechanisms that `demo` compares.

/// The scenario keys that the demo sets.
pub(crate) const DEMO_KEYS: [&str; 3] =
    ["flow_control.kind", "coding.drain", "rate_control.algorithm"];
/// The mechanisms that the demo compares. Each has a title, and a value for each of `DEMO_KEYS`.
pub(crate) const MECHANISMS: [(&str, [&str; 3]); 8] = [
    ("tail drop", ["none", "off", "none"]),
    ("PFC", ["pfc", "off", "none"]),
    ("PFC, detours", ["pfc", "detour", "none"]),
    ("PFC, XOR", ["pfc", "xor", "none"]),
    ("PFC, segments", ["pfc", "segment", "none"]),
    ("F-PFC", ["f-pfc", "off", "none"]),
    ("PFC, CMDPD", ["pfc", "off", "cmdpd"]),
    ("PFC, DCQCN", ["pfc", "off", "dcqcn"]),
];

/// The scenario of `demo --guests`, the programs that it runs, and the titles of the mechanisms that it compares.
pub(crate) const GUEST_SCENARIO: &str = "redis-victim";
pub(crate) const GUEST_PROGRAMS: [&str; 3] = ["redis-server", "redis-cli", "redis-benchmark"];
pub(crate) const GUEST_MECHANISMS: [&str; 3] = ["PFC", "PFC, XOR", "F-PFC"];

/// Which demo is run.
#[derive(Clone, Copy, PartialEq)]
pub enum Demo {
    /// The built-in `hotspot` under each mechanism.
    HotSpot,
    /// Redis on guests, as the victim of a hot spot.
    Guests,
}

/// Returns the mechanism whose values are the first of a demo run's `varied` ones.
pub(crate) fn mechanism(varied: &[crate::Override]) -> &'static str {
    let values = || varied.iter().take(DEMO_KEYS.len()).map(|varied| &varied.text);
    MECHANISMS.iter().find(|own| values().eq(own.1)).map_or("", |own| own.0)
}
