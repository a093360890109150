//! The keys of `[repair]`.

use serde::{Deserialize, Serialize};

use crate::Time;

/// End-to-end repair of lost packets by forward error correction (FEC).
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Repair {
    /// What ends a segment, which is the run of packets that repair packets protect together.
    pub segment: Option<Segment>,
    /// The number of paths that share no link over which a segment is spread.
    pub paths: PathCount,
    /// How a segment that is spread survives the loss of one path.
    pub scheme: Scheme,
    /// The most delay that repair may add.
    pub budget: Option<Time>,
}

/// What ends a segment of repair. It is written `off`, `dynamic`, or as a number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Segment {
    /// There is no repair.
    #[default]
    Off,
    /// The delay budget ends a segment.
    Dynamic,
    /// A segment ends after this many packets.
    Packets(u64),
}

impl schemars::JsonSchema for Segment {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "Segment".into()
    }

    fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
        schemars::json_schema!({ "type": ["string", "integer"], "pattern": "^(off|dynamic|[0-9]+)$", "minimum": 1 })
    }
}

impl Serialize for Segment {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match *self {
            Self::Off => serializer.serialize_str("off"),
            Self::Dynamic => serializer.serialize_str("dynamic"),
            Self::Packets(count) => serializer.serialize_u64(count),
        }
    }
}

impl<'de> Deserialize<'de> for Segment {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(
            untagged,
            expecting = "this is no segment, expected `off`, `dynamic`, or a number of packets"
        )]
        enum Written {
            Packets(u64),
            Word(String),
        }
        match Written::deserialize(deserializer)? {
            Written::Packets(count) => Ok(Self::Packets(count)),
            Written::Word(word) => match &word[..] {
                "off" => Ok(Self::Off),
                "dynamic" => Ok(Self::Dynamic),
                _ => word.parse().map(Self::Packets).map_err(|_| {
                    serde::de::Error::unknown_variant(&word, &["off", "dynamic", "16"])
                }),
            },
        }
    }
}

/// The number of disjoint paths over which a segment is spread. It is written as a number, or `all`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PathCount {
    /// So many, or as many as two routers have between them if that is fewer.
    Number(usize),
    /// As many as two routers have between them.
    All,
}

impl Default for PathCount {
    fn default() -> Self {
        Self::Number(1)
    }
}

impl schemars::JsonSchema for PathCount {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "PathCount".into()
    }

    fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
        schemars::json_schema!({ "type": ["string", "integer"], "pattern": "^(all|[0-9]+)$", "minimum": 1 })
    }
}

impl Serialize for PathCount {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match *self {
            Self::Number(count) => count.serialize(serializer),
            Self::All => serializer.serialize_str("all"),
        }
    }
}

impl<'de> Deserialize<'de> for PathCount {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(
            untagged,
            expecting = "this is no number of paths, expected a whole number or `all`"
        )]
        enum Written {
            Number(usize),
            Word(String),
        }
        match Written::deserialize(deserializer)? {
            Written::Number(count) => Ok(Self::Number(count)),
            Written::Word(word) if word == "all" => Ok(Self::All),
            Written::Word(word) => word
                .parse()
                .map(Self::Number)
                .map_err(|_| serde::de::Error::unknown_variant(&word, &["all", "8"])),
        }
    }
}

/// How a segment that is spread over several paths survives the loss of one.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema,
)]
#[serde(rename_all = "kebab-case")]
pub enum Scheme {
    /// The XOR of the segment's packets takes one more path.
    #[default]
    Code,
    /// The control experiment: each packet takes two paths.
    Duplicate,
}
