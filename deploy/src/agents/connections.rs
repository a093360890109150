//! The daemon's connections to its agents, of which any may be absent or stalled.

use std::io;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use xorfabric_dataplane::{Request, Response};
use xorfabric_proto::Time;
use xorfabric_proto::faults::Health;
use xorfabric_proto::table::Tables;

use super::messages::{Call, Reply};
use super::statuses::Statuses;
use crate::lock;

/// The time after which an agent that has not replied is disconnected, and must join again.
const TIMEOUT: Duration = Duration::from_secs(5);
/// The timeout of an agent whose links are all down at its neighbours.
const TIMEOUT_IF_SILENT: Duration = Duration::from_millis(250);

/// Sends an agent its calls. Dropping it must close the connection.
pub type Caller = Box<dyn Fn(&Call) -> io::Result<()> + Send>;

pub(super) struct Connection {
    pub(super) number: u64,
    pub(super) caller: Caller,
    pub(super) replies: Receiver<Reply>,
    /// By how many nanoseconds the agent's clock is ahead of the daemon's.
    pub(super) lead: i64,
}

pub(super) struct Connections {
    pub(super) tables: Arc<Tables>,
    pub(super) statuses: Arc<Mutex<Statuses>>,
    /// The connection of each router's agent.
    pub(super) routers: Vec<Option<Connection>>,
}

impl Connections {
    /// Sends each present agent what `call` returns for its router, all at once. Returns the replies that come in
    /// time, each with its router.
    pub(super) fn call(
        &mut self,
        mut call: impl FnMut(usize) -> Option<Call>,
    ) -> Vec<(usize, Reply)> {
        let started = Instant::now();
        let mut called = Vec::new();
        for (router, connection) in self.routers.iter().enumerate() {
            if let Some(connection) = connection
                && let Some(mut call) = call(router)
            {
                if let Call::Request(Request::Start(at, _)) = &mut call {
                    *at = Time::nanos(at.as_nanos().saturating_add_signed(connection.lead));
                }
                // A broken connection shows as a missing reply.
                let _ = (connection.caller)(&call);
                called.push(router);
            }
        }
        let mut replies = Vec::new();
        for router in called {
            match self.await_reply(router, started) {
                Some(reply) => replies.push((router, reply)),
                None => self.disconnect(router),
            }
        }
        replies
    }

    /// Does what [`Self::call`] does, with requests for the agents' shards.
    pub(super) fn ask(
        &mut self,
        mut request: impl FnMut(usize) -> Option<Request>,
    ) -> Vec<(usize, Response)> {
        let response = |(router, reply)| match reply {
            Reply::Response(response) => Some((router, response)),
            Reply::Reading(_) => None,
        };
        self.call(|router| request(router).map(Call::Request))
            .into_iter()
            .filter_map(response)
            .collect()
    }

    fn await_reply(&self, router: usize, started: Instant) -> Option<Reply> {
        let replies = &self.routers[router].as_ref()?.replies;
        loop {
            let is_silent =
                lock(&self.statuses).seen_by_neighbors(&self.tables, router) == Some(Health::Down);
            let left = if is_silent { TIMEOUT_IF_SILENT } else { TIMEOUT }
                .saturating_sub(started.elapsed());
            match replies.recv_timeout(left.min(TIMEOUT_IF_SILENT / 8)) {
                Err(RecvTimeoutError::Timeout) if !left.is_zero() => {}
                reply => return reply.ok(),
            }
        }
    }

    pub(super) fn disconnect(&mut self, router: usize) {
        self.routers[router] = None;
        let mut statuses = lock(&self.statuses);
        statuses.routers[router].connection = None;
        statuses.note_change();
    }
}
