//! How shards and callers wake the thread that manages a live fabric's faults.

use std::sync::mpsc::{self, Receiver, Sender};

use xorfabric_proto::faults::Update;

/// Why the thread that manages faults wakes.
pub enum Wake {
    /// A link state has changed, or a caller may have changed something.
    Change,
    /// The daemon has answered a report, or has failed to.
    Update(Option<Update>),
    /// The fabric is being dropped.
    Stop,
}

/// Wakes the thread that manages faults.
#[derive(Clone)]
pub struct Bell(Sender<Wake>);

impl Bell {
    /// Returns a bell, and the receiver on which the fault manager's thread waits.
    pub fn new() -> (Self, Receiver<Wake>) {
        let (sender, receiver) = mpsc::channel();
        (Self(sender), receiver)
    }

    /// Wakes the fault manager's thread, unless that thread has ended.
    pub fn ring(&self, wake: Wake) {
        let _ = self.0.send(wake);
    }
}
