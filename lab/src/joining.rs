//! The reconnect loop of agents and traffic generators. They keep rejoining their daemon for as long as they run.

use std::io;
use std::time::Duration;

use xorfabric_deploy::rpc::channel::{self, Receiver, Sender};
use xorfabric_deploy::rpc::endpoint::Dialer;

use crate::Error;

const RETRY: Duration = Duration::from_millis(100);
/// The wait before a retry after a refusal. It is longer, since a person must fix the cause.
const RETRY_IF_REFUSED: Duration = Duration::from_secs(1);

/// Why a connection to the daemon has ended.
pub(crate) enum Disconnect {
    Lost(io::Error),
    /// One end cannot work with the other.
    Refused(Error),
}

impl From<io::Error> for Disconnect {
    fn from(error: io::Error) -> Self {
        Self::Lost(error)
    }
}

impl Disconnect {
    /// Returns the refusal for a `cause` that the daemon at `dialer` has given.
    pub(crate) fn turned_away(dialer: &Dialer, cause: impl std::fmt::Display) -> Self {
        Self::Refused(Error::failed(format!(
            "cannot join the daemon at {}: {cause}",
            dialer.address()
        )))
    }
}

/// Connects to the daemon again and again, and calls `visit` for each connection. `visit` sets its flag
/// once the daemon has admitted it. A refusal before the first admission is returned. A later one is
/// only logged, since there is then a fabric to lose.
pub(crate) fn keep_joining(
    dialer: &Dialer,
    mut visit: impl FnMut(&Sender, &mut Receiver, &mut bool) -> Result<(), Disconnect>,
) -> Error {
    let (address, mut has_been_in, mut said) = (dialer.address(), false, String::new());
    loop {
        let mut is_in = false;
        let disconnect = match channel::join(dialer) {
            Ok((sender, mut receiver)) => {
                let disconnect = visit(&sender, &mut receiver, &mut is_in).err();
                // The daemon closes the connection once it has read the reason.
                if matches!(disconnect, Some(Disconnect::Refused(_))) {
                    drop((sender, receiver.receive::<serde::de::IgnoredAny>()));
                }
                disconnect
            }
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                Some(Disconnect::turned_away(dialer, error))
            }
            Err(error) => Some(error.into()),
        };
        has_been_in |= is_in;
        let (message, wait) = match disconnect {
            Some(Disconnect::Refused(error)) if !has_been_in => return error,
            Some(Disconnect::Refused(error)) => (error.in_one_line(), RETRY_IF_REFUSED),
            Some(Disconnect::Lost(error)) if !is_in => {
                (format!("waiting for the daemon at {address}: {error}"), RETRY)
            }
            _ => (format!("the daemon at {address} has gone"), RETRY),
        };
        if message != said && wait == RETRY {
            tracing::info!("{message}");
        } else if message != said {
            tracing::warn!("{message}");
        }
        said = message;
        std::thread::sleep(wait);
    }
}
