//! A traffic's `adapter`: which of their adapters the hosts of its flows use.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use xorfabric_control::Plan;
use xorfabric_proto::{HostId, Invalid};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub(super) enum AdapterRule {
    /// Each flow or connection takes one adapter, drawn at random from the nearest.
    Any,
    /// Each flow is striped over all adapters.
    All,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(
    untagged,
    expecting = "this names no adapter, expected \"any\", \"all\", a number from 0, or a list with a number for each host of `from`"
)]
#[schemars(rename = "Adapters")]
pub(super) enum Written {
    Rule(AdapterRule),
    One(usize),
    Each(Vec<usize>),
}

/// Which adapters a traffic's flows use. A host's adapters are numbered from 0, in the order of its links.
#[derive(Clone, Debug, Default)]
pub(crate) struct Pins {
    /// Whether each flow is striped over all adapters.
    pub(crate) is_striped: bool,
    usual: Option<usize>,
    by_host: BTreeMap<HostId, usize>,
}

impl Pins {
    /// Returns the number of the adapter to which `host` is pinned, if it is.
    pub(crate) fn of(&self, host: HostId) -> Option<usize> {
        self.by_host.get(&host).copied().or(self.usual)
    }
}

impl Written {
    /// Checks this value of `key`. The traffic's `from` has these `hosts`, in its order.
    pub(super) fn resolve(
        &self,
        key: &str,
        hosts: &[HostId],
        plan: &Plan,
        warnings: &mut Vec<String>,
    ) -> Result<Pins, Invalid> {
        let adapters = plan.adapters();
        let most = adapters.iter().map(Vec::len).max().unwrap_or(1);
        if most == 1 && *self != Self::Rule(AdapterRule::Any) {
            warnings.push(format!("{key} has no effect: no host has more than one adapter"));
            return Ok(Pins::default());
        }
        let check = |number: usize, who: String, count: usize| {
            let cause = format!("{who} has no adapter {number}");
            (number < count).then_some(number).ok_or(Invalid::new(
                key,
                cause,
                format!("give 0 to {}", count - 1),
            ))
        };
        let mut pins = Pins::default();
        match self {
            Self::Rule(rule) => pins.is_striped = *rule == AdapterRule::All,
            Self::One(number) => pins.usual = Some(check(*number, "this fabric".into(), most)?),
            Self::Each(numbers) if numbers.len() != hosts.len() => {
                let cause =
                    format!("it has {} numbers, and `from` {} hosts", numbers.len(), hosts.len());
                return Err(Invalid::new(
                    key,
                    cause,
                    "give one number, or one for each host of `from`",
                ));
            }
            Self::Each(numbers) => {
                for (&host, &number) in hosts.iter().zip(numbers) {
                    pins.by_host.insert(
                        host,
                        check(number, host.to_string(), adapters[host.index()].len())?,
                    );
                }
            }
        }
        Ok(pins)
    }
}
