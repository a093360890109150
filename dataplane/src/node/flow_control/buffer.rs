//! The buffer that all ports of a router share, and how full it has been.

use serde::{Deserialize, Serialize};
use xorfabric_proto::Bytes;

/// A router's pool, which lanes draw on beyond their reserves. PFC's headroom lies outside it.
pub(crate) struct SharedBuffer {
    size: u64,
    used: u64,
    peak: u64,
    /// The most bytes that a lane or a port's lossy lanes have held, and their threshold at that time.
    fullest: [u64; 2],
}

/// How full the routers' buffers have been.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct BufferUse {
    /// The most bytes that any router has had in its shared pool.
    pub peak_bytes: u64,
    /// The size of that pool.
    pub pool_bytes: u64,
    /// The most bytes that any lossless ingress lane, or the lossy lanes of any egress port, have held.
    pub peak_lane_bytes: u64,
    /// The bytes above which that lane was paused at that time, or dropped packets.
    pub threshold_bytes: u64,
}

impl BufferUse {
    /// Returns the higher pool and the higher lane of two routers.
    pub(crate) fn max(self, other: Self) -> Self {
        let pool = |own: Self| (own.peak_bytes, own.pool_bytes);
        let lane = |own: Self| (own.peak_lane_bytes, own.threshold_bytes);
        let (peak_bytes, pool_bytes) = pool(self).max(pool(other));
        let (peak_lane_bytes, threshold_bytes) = lane(self).max(lane(other));
        Self { peak_bytes, pool_bytes, peak_lane_bytes, threshold_bytes }
    }
}

impl SharedBuffer {
    /// Returns an empty pool of this `size`. A router whose ports have buffers of their own has none.
    pub(crate) fn new(size: Option<Bytes>) -> Self {
        Self { size: size.map_or(0, Bytes::get), used: 0, peak: 0, fullest: [0; 2] }
    }

    /// Returns the bytes that no lane uses.
    #[inline(always)]
    pub(crate) fn free(&self) -> u64 {
        self.size.saturating_sub(self.used)
    }

    /// Notes that a lane which had `before` bytes in the pool now has `after`.
    #[inline(always)]
    pub(crate) fn change(&mut self, before: u64, after: u64) {
        self.used = self.used - before + after;
        self.peak = self.peak.max(self.used);
    }

    /// Notes that a lane holds so many `bytes` under this `threshold`.
    #[inline(always)]
    pub(crate) fn note_lane(&mut self, bytes: u64, threshold: u64) {
        if bytes > self.fullest[0] {
            self.fullest = [bytes, threshold];
        }
    }

    /// Returns how full the pool has been, if there is one.
    pub(crate) fn usage(&self) -> Option<BufferUse> {
        let [peak_lane_bytes, threshold_bytes] = self.fullest;
        (self.size > 0).then_some(BufferUse {
            peak_bytes: self.peak,
            pool_bytes: self.size,
            peak_lane_bytes,
            threshold_bytes,
        })
    }
}
