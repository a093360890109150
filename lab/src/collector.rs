//! Sends telemetry reports to a collector. They use this process's own network, never a fabric's.

use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::sync::OnceLock;
use std::thread::JoinHandle;
use std::time::Duration;

use socket2::{Domain, Socket, Type};
use xorfabric_dataplane::Feed;
use xorfabric_proto::settings::Telemetry;

use crate::Error;

/// The flag that allows a collector beyond loopback.
pub(crate) const FLAG: &str = "--allow-remote-collector";

/// Returns whether reports to `collector` would leave loopback.
pub(crate) fn is_remote(collector: SocketAddr) -> bool {
    !collector.ip().to_canonical().is_loopback()
}

/// Announces the `collectors` that a command will send to, or refuses one beyond loopback without [`FLAG`]. Every
/// command that sends reports calls this first, since a scenario may be someone else's.
pub(crate) fn admit(
    collectors: impl IntoIterator<Item = SocketAddr> + Clone,
    allows_remote: bool,
) -> Result<(), Error> {
    if let Some(to) = collectors.clone().into_iter().find(|&to| is_remote(to) && !allows_remote) {
        return Err(Error::bad_input(
            format!(
                "telemetry.collector: {to} is beyond loopback, and would be sent a report of each sampled packet"
            ),
            format!("add `{FLAG}` to send them there, or choose a collector on 127.0.0.1"),
        ));
    }
    for to in collectors {
        tracing::info!("telemetry reports go to the collector at {to}");
    }
    Ok(())
}

/// One socket for each version of IP. They are not bound, so nothing listens until a report is sent.
static SOCKETS: OnceLock<[io::Result<UdpSocket>; 2]> = OnceLock::new();

/// Opens and returns the report sockets. Call this before the process enters a network namespace of its own.
pub(crate) fn prepare() -> &'static [io::Result<UdpSocket>; 2] {
    let open = |domain| Socket::new(domain, Type::DGRAM, None).map(UdpSocket::from);
    SOCKETS.get_or_init(|| [Domain::IPV4, Domain::IPV6].map(open))
}

/// The thread that sends telemetry reports. It ends when its feed does.
pub(crate) struct Export(JoinHandle<()>);

impl Export {
    /// Starts the export if `settings` name a collector. `report` is given `report_every`, and returns the engine's
    /// feed of reports.
    pub(crate) fn of(
        settings: &Telemetry,
        report: impl FnOnce(u32) -> io::Result<Feed<Vec<u8>>>,
    ) -> Result<Option<Self>, Error> {
        settings
            .collector
            .map(|to| Self::start(to, report(settings.report_every.get())?))
            .transpose()
    }

    pub(crate) fn start(to: SocketAddr, feed: Feed<Vec<u8>>) -> Result<Self, Error> {
        let failed =
            move |error: &io::Error| format!("cannot send to the collector at {to}: {error}");
        let socket = prepare()[usize::from(to.is_ipv6())]
            .as_ref()
            .map_err(|error| Error::failed(failed(error)))?;
        let work = move || {
            crate::cores::yield_to_others();
            let (mut has_failed, mut has_missed) = (false, false);
            while let Some(reports) = feed.next(Duration::from_secs(1)) {
                for error in reports.iter().filter_map(|report| socket.send_to(report, to).err()) {
                    if !std::mem::replace(&mut has_failed, true) {
                        tracing::warn!("{}", failed(&error));
                    }
                }
                if feed.missed() > 0 && !std::mem::replace(&mut has_missed, true) {
                    tracing::warn!(
                        "telemetry reports come too fast, and some are left out; raise `telemetry.report_every`"
                    );
                }
            }
        };
        Ok(Self(std::thread::Builder::new().name("reports".into()).spawn(work)?))
    }

    /// Waits until the feed has ended and its last report has been sent.
    pub(crate) fn finish(self) {
        self.0.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
    }
}
