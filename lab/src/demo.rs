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
