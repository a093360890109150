//! Checks an interface's carrier. Without a carrier, the kernel drops what a packet socket sends but reports success.

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use crate::port::sys;

/// How long a check of the carrier is trusted. For this long after the carrier is lost, frames may still count as sent.
const TRUSTED_FOR: Duration = Duration::from_millis(1);

pub(super) struct Carrier {
    interface: String,
    trusted_until: Instant,
}

impl Carrier {
    pub(super) fn new(interface: &str) -> Self {
        Self { interface: interface.into(), trusted_until: Instant::now() }
    }

    #[inline]
    pub(super) fn is_there(&mut self, socket: &OwnedFd) -> bool {
        let now = Instant::now();
        if now >= self.trusted_until && sys::may_be_running(socket, &self.interface) {
            self.trusted_until = now + TRUSTED_FOR;
        }
        now < self.trusted_until
    }
}
