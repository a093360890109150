//! Where a daemon listens and its clients connect: a Unix socket of one user, or TCP with mutual TLS.

use std::net::TcpListener;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::Semaphore;
use tokio_rustls::{TlsAcceptor, TlsConnector};

use super::{http, tls};

/// The time after which a client that has not shown its certificate is disconnected.
const HANDSHAKE: Duration = Duration::from_secs(5);
/// The most TLS handshakes at once, which limits the descriptors that unauthenticated clients can take.
const MOST_HANDSHAKES: usize = 256;

/// The address of a daemon: `unix:PATH` or `tcp:HOST:PORT`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Address {
    /// The path of a Unix socket.
    Unix(PathBuf),
    /// The host and the port of a TCP socket.
    Tcp(String),
}

impl FromStr for Address {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let has_port = |rest: &str| {
            let parts = rest.rsplit_once(':');
            parts.is_some_and(|(host, port)| {
                !host.is_empty() && port.parse::<u16>().is_ok_and(|port| port > 0)
            })
        };
        match text.split_once(':') {
            Some(("unix", path)) if !path.is_empty() => Ok(Self::Unix(path.into())),
            Some(("tcp", rest)) if has_port(rest) => Ok(Self::Tcp(rest.into())),
            _ => Err(format!("`{text}` is no address")),
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unix(path) => write!(f, "unix:{}", path.display()),
            Self::Tcp(place) => write!(f, "tcp:{place}"),
        }
    }
}

pub(crate) trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

/// An address to listen at, with the TLS settings that admit clients over TCP.
#[derive(Clone)]
pub struct Endpoint(Transport<TlsAcceptor>);

/// A Unix socket's path, or a TCP address with its TLS settings. TCP never comes without TLS.
#[derive(Clone)]
enum Transport<T> {
    Unix(PathBuf),
    Tcp(String, T),
}

impl<T> Transport<T> {
    fn new(
        address: Address,
        certificates: Option<&Path>,
        read: fn(&Path) -> io::Result<T>,
    ) -> io::Result<Self> {
        match (address, certificates) {
            (Address::Unix(path), _) => Ok(Self::Unix(path)),
            (Address::Tcp(place), Some(folder)) => Ok(Self::Tcp(place, read(folder)?)),
            (Address::Tcp(_), None) => Err(io::Error::other("TCP needs certificates")),
        }
    }

    fn address(&self) -> Address {
        match self {
            Self::Unix(path) => Address::Unix(path.clone()),
            Self::Tcp(place, _) => Address::Tcp(place.clone()),
        }
    }
}

/// An [`Endpoint`] that is listening.
pub struct Listener(Socket);

enum Socket {
    /// A Unix socket with its path and the inode of its file. The file is removed when the listener is dropped.
    Unix(UnixListener, PathBuf, u64),
    Tcp(TcpListener, TlsAcceptor),
}

impl Endpoint {
    /// Returns an endpoint at `address`. TCP needs the folder of `certificates`, which is read now.
    pub fn new(address: Address, certificates: Option<&Path>) -> io::Result<Self> {
        Transport::new(address, certificates, tls::acceptor).map(Self)
    }

    /// Returns the address that the endpoint listens at.
    pub fn address(&self) -> Address {
        self.0.address()
    }

    /// Starts to listen.
    pub fn open(&self) -> io::Result<Listener> {
        Ok(Listener(match &self.0 {
            Transport::Unix(path) => {
                Socket::Unix(http::listen(path)?, path.clone(), path.symlink_metadata()?.ino())
            }
            Transport::Tcp(place, tls) => Socket::Tcp(TcpListener::bind(place)?, tls.clone()),
        }))
    }
}

impl Listener {
    /// Serves `api` until `stop` completes. Connections that are open then are cut off with their runtime.
    pub async fn serve(self, api: axum::Router, stop: impl Future<Output = ()>) -> io::Result<()> {
        let answer = move |stream: Box<dyn Stream>| {
            let (http, api) = (hyper::server::conn::http1::Builder::new(), api.clone());
            http.serve_connection(TokioIo::new(stream), TowerToHyperService::new(api))
                .with_upgrades()
        };
        let accept = async {
            match &self.0 {
                Socket::Unix(socket, ..) => {
                    socket.set_nonblocking(true)?;
                    let mut socket = tokio::net::UnixListener::from_std(socket.try_clone()?)?;
                    loop {
                        let (stream, _) = axum::serve::Listener::accept(&mut socket).await;
                        tokio::spawn(answer(Box::new(stream)));
                    }
                }
                Socket::Tcp(socket, tls) => {
                    socket.set_nonblocking(true)?;
                    let mut socket = tokio::net::TcpListener::from_std(socket.try_clone()?)?;
                    let turns = Arc::new(Semaphore::new(MOST_HANDSHAKES));
                    loop {
                        let turn = turns.clone().acquire_owned().await;
                        let (stream, from) = axum::serve::Listener::accept(&mut socket).await;
                        let (_, answer) = (stream.set_nodelay(true), answer.clone());
                        let handshake = tokio::time::timeout(HANDSHAKE, tls.accept(stream));
                        tokio::spawn(async move {
                            let outcome = handshake.await.unwrap_or_else(|late| Err(late.into()));
                            drop(turn);
                            match outcome {
                                Ok(stream) => drop(answer(Box::new(stream)).await),
                                Err(error) => tracing::debug!(%from, %error, "client refused"),
                            }
                        });
                    }
                }
            }
        };
        tokio::select! {
            result = accept => result,
            () = stop => Ok(()),
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        // Another program may have put a file of its own there since.
        if let Socket::Unix(_, path, inode) = &self.0
            && path.symlink_metadata().is_ok_and(|found| found.ino() == *inode)
        {
            let _ = std::fs::remove_file(path);
        }
    }
}

/// An address to connect to, with the TLS settings that a client needs over TCP.
#[derive(Clone)]
pub struct Dialer(Transport<TlsConnector>);

impl Dialer {
    /// Returns a dialer for `address`. TCP needs the folder of `certificates`, which is read now.
    pub fn new(address: Address, certificates: Option<&Path>) -> io::Result<Self> {
        Transport::new(address, certificates, tls::connector).map(Self)
    }

    /// Returns the address that the dialer connects to.
    pub fn address(&self) -> Address {
        self.0.address()
    }

    pub(crate) async fn connect(&self) -> io::Result<Box<dyn Stream>> {
        match &self.0 {
            Transport::Unix(path) => Ok(Box::new(tokio::net::UnixStream::connect(path).await?)),
            Transport::Tcp(place, tls) => {
                let stream = tokio::net::TcpStream::connect(place).await?;
                stream.set_nodelay(true)?;
                let name = tls::SERVER_NAME.try_into().map_err(io::Error::other)?;
                Ok(Box::new(tls.connect(name, stream).await?))
            }
        }
    }
}
