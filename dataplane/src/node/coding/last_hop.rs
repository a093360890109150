//! Keeps draining from outrunning a host's own link.
//!
//! If a link is as fast as any host's, the packets to one host alone could all cross it in time. They wait only for the
//! share of the link that other packets take. Draining more of them than that share moves their queue to the last hop,
//! where coding cannot help and more packets wait behind it.

use xorfabric_proto::{HostId, Lane};

/// A host stays the main one until other hosts have had this many packets more.
const LONGEST_LEAD: u16 = 256;

pub(super) struct LastHop {
    /// The host and lane that have most of the link's packets, if any has, by the Boyer-Moore majority vote.
    main: (HostId, Lane),
    lead: u16,
    /// The bytes of the link that other hosts' packets have taken, less the main host's bytes that were drained.
    credit: i64,
    most: i64,
}

impl LastHop {
    /// Creates a tracker whose credit or debt is limited to `most` bytes.
    pub(super) fn new(most: u64) -> Self {
        Self { main: Default::default(), lead: 0, credit: 0, most: most as i64 }
    }

    /// Returns whether a group may start with a packet to `host` on `lane`.
    #[inline]
    pub(super) fn allows(&self, host: HostId, lane: Lane) -> bool {
        self.credit > 0 || self.lead > 0 && self.main != (host, lane)
    }

    /// Counts a packet that leaves a congested queue. `is_drained` says that it is in a group, and not the first.
    #[inline]
    pub(super) fn count(&mut self, (host, lane): (HostId, Lane), len: u16, is_drained: bool) {
        if self.lead == 0 {
            self.main = (host, lane);
        }
        if self.main == (host, lane) {
            self.lead = (self.lead + 1).min(LONGEST_LEAD);
            self.credit = (self.credit - i64::from(len) * i64::from(is_drained)).max(-self.most);
        } else {
            self.lead -= 1;
            self.earn(if is_drained { 0 } else { len.into() });
        }
    }

    /// Counts a frame whose destination has not been read. Only its `lane` can show that it is not the main host's.
    #[inline]
    pub(super) fn count_frame(&mut self, lane: Lane, len: usize) {
        if self.lead > 0 && lane != self.main.1 {
            self.earn(len);
        }
    }

    /// Counts `len` bytes that are not the main host's.
    #[inline]
    pub(super) fn earn(&mut self, len: usize) {
        self.credit = (self.credit + len as i64).min(self.most);
    }
}
