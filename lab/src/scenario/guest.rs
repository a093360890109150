//! `[guest]`: the hosts that run real programs in a simulation.

use serde::{Deserialize, Serialize};
use xorfabric_proto::mechanism::Keys;
use xorfabric_proto::{Bytes, Invalid, Time};

const MEMORY: std::ops::RangeInclusive<Bytes> =
    Bytes::new(48_000_000)..=Bytes::new(256_000_000_000);
/// The cost of a system call is spent in steps of at most a microsecond, each of which takes the machine several.
const HIGHEST_COST: Time = Time::millis(1);
const SHORTEST_WATCHDOG: Time = Time::millis(200);

/// The hosts that run a `command`, `mpi` or the kernel's TCP in a simulation.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub(crate) struct Guest {
    /// The memory of each guest. Only what it uses is taken from the machine.
    pub(crate) memory: Bytes,
    /// The path of a User-Mode Linux kernel, in place of the one that `xorfabric guest build` makes.
    pub(crate) kernel: Option<String>,
    /// Settings of each guest's kernel, such as `"net.ipv4.tcp_congestion_control" = "dctcp"`.
    #[schemars(with = "serde_json::Map<String, serde_json::Value>")]
    sysctl: Keys,
    /// The virtual time that each system call takes.
    pub(crate) syscall_cost: Time,
    /// The virtual time that a guest spends on each packet that it sends or receives.
    pub(crate) packet_cost: Time,
    /// The least time between two interrupts of a guest's NIC, during a bulk transfer.
    pub(crate) moderation: Time,
    /// The CPU time for which a guest may compute while its clock stands still.
    pub(crate) watchdog: Time,
}

impl Default for Guest {
    fn default() -> Self {
        Self {
            memory: Bytes::new(256_000_000),
            kernel: None,
            sysctl: Keys::new(),
            syscall_cost: Time::ZERO,
            packet_cost: Time::ZERO,
            moderation: Time::micros(8),
            watchdog: Time::millis(10_000),
        }
    }
}

/// Returns each value in `table` with its whole name. A name with dots and no quotes is a table of tables in TOML.
fn flatten<'a>(prefix: &str, table: &'a Keys) -> Vec<(String, &'a toml::Value)> {
    let entry = |(name, value): (&String, &'a toml::Value)| match value {
        toml::Value::Table(inner) => flatten(&format!("{prefix}{name}."), inner),
        _ => vec![(format!("{prefix}{name}"), value)],
    };
    table.iter().flat_map(entry).collect()
}

/// Returns a setting's value as the kernel reads it, unless it is of a type that no setting has.
fn text(value: &toml::Value) -> Option<String> {
    match value {
        toml::Value::String(text) => Some(text.clone()),
        toml::Value::Integer(number) => Some(number.to_string()),
        toml::Value::Boolean(is_on) => Some(u8::from(*is_on).to_string()),
        toml::Value::Array(all) => {
            Some(all.iter().map(text).collect::<Option<Vec<_>>>()?.join(" "))
        }
        _ => None,
    }
}

impl Guest {
    /// Returns the name and the value of each kernel setting.
    pub(crate) fn sysctls(&self) -> Vec<(String, String)> {
        flatten("", &self.sysctl)
            .into_iter()
            .filter_map(|(name, value)| Some((name, text(value)?)))
            .collect()
    }

    pub(super) fn uses_dctcp(&self) -> bool {
        self.sysctls()
            .iter()
            .any(|(name, value)| name == "net.ipv4.tcp_congestion_control" && value == "dctcp")
    }

    pub(super) fn check(&self) -> Result<(), Invalid> {
        if !MEMORY.contains(&self.memory) {
            let remedy = format!("give {} to {}", MEMORY.start(), MEMORY.end());
            return Err(Invalid::new(
                "guest.memory",
                format!("a guest cannot have {}", self.memory),
                remedy,
            ));
        } else if self.watchdog < SHORTEST_WATCHDOG {
            let cause = format!("{} is too short to be measured", self.watchdog);
            return Err(Invalid::new(
                "guest.watchdog",
                cause,
                format!("give at least {SHORTEST_WATCHDOG}"),
            ));
        }
        for (key, cost) in [
            ("guest.syscall_cost", self.syscall_cost),
            ("guest.packet_cost", self.packet_cost),
            ("guest.moderation", self.moderation),
        ] {
            if cost > HIGHEST_COST {
                return Err(Invalid::new(
                    key,
                    format!("{cost} is too long"),
                    format!("give at most {HIGHEST_COST}"),
                ));
            }
        }
        for (name, value) in flatten("", &self.sysctl) {
            let is_word = |word: &str| {
                !word.is_empty()
                    && word.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c))
            };
            if !name.split('.').all(is_word) {
                let remedy = "give a name as `sysctl` shows it, such as \"net.ipv4.tcp_ecn\"";
                return Err(Invalid::new(
                    "guest.sysctl",
                    format!("{name:?} is no setting"),
                    remedy,
                ));
            } else if text(value).is_none_or(|text| text.trim().is_empty()) {
                let remedy = "give a whole number, a text, or a list of those";
                return Err(Invalid::new(
                    "guest.sysctl",
                    format!("{name} cannot be {value}"),
                    remedy,
                ));
            }
        }
        Ok(())
    }
}
