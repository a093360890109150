//! A queue policy that cuts the payload off a packet which meets a long queue, and lets headers overtake data.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use xorfabric::queue::{PortInfo, QueuePolicy, QueueState, QueuedPacket, Verdict};
use xorfabric::{Bytes, Invalid};

/// The keys under `[queue.trim]`.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Trim {
    /// A data packet is trimmed if so many bytes wait before it.
    threshold: Bytes,
    /// The class of headers, ACKs and pulls, which has strict priority.
    class: u8,
}

impl Default for Trim {
    fn default() -> Self {
        Self { threshold: Bytes::new(12_000), class: 1 }
    }
}

impl Trim {
    pub(crate) fn new(keys: &mut Self, port: &PortInfo) -> Result<Self, Invalid> {
        if keys.threshold >= port.buffer {
            let cause =
                format!("a port holds only {}, and so would drop before it trims", port.buffer);
            return Err(Invalid::new(
                "threshold",
                cause,
                "lower it, or raise `flow_control.buffer`",
            ));
        }
        Ok(keys.clone())
    }
}

impl QueuePolicy for Trim {
    fn admit(&mut self, packet: &QueuedPacket, queue: &QueueState) -> Verdict {
        if packet.flow.is_some() && !packet.is_flow_data {
            Verdict::MoveTo(self.class)
        } else if packet.is_flow_data && queue.bytes() >= self.threshold.get() {
            Verdict::Trim(self.class)
        } else {
            Verdict::Enqueue
        }
    }

    fn priority(&self) -> Option<Vec<u8>> {
        Some(vec![self.class])
    }
}
