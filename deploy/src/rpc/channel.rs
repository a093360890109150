//! A persistent connection between a daemon and a process that has joined it, over which either end may send.
//!
//! The connection starts as an HTTP upgrade request, which names the version. Each message is then four bytes of length
//! and that much JSON. An empty message is a heartbeat.

use std::io;
use std::time::Duration;

use axum::extract::Request;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::get;
use http_body_util::{BodyExt, Empty, Limited};
use hyper_util::rt::TokioIo;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::endpoint::{Dialer, Stream};
use super::{http, tls};

const PATH: &str = "/v1/join";
/// The protocol's name. The formats of tables and counters are not stable, so each release connects only to itself.
const VERSION: &str = concat!("xorfabric/", env!("CARGO_PKG_VERSION"));
/// The most bytes in one message. The tables of the largest multi-process fabric take less.
const LARGEST_MESSAGE: usize = 256 << 20;
/// The most messages that have been read from the stream and wait for the [`Receiver`].
const UNHEARD: usize = 4;
const HEARTBEAT: Duration = Duration::from_secs(1);
/// The time without a byte after which the other end counts as gone.
const SILENCE: Duration = Duration::from_secs(10);
/// The timeout of one attempt to connect to the daemon's machine, which is then tried anew.
const CONNECTING: Duration = Duration::from_secs(5);

/// The sending half of a channel. When its last clone is dropped, the channel closes after the queued messages are
/// sent.
#[derive(Clone)]
pub struct Sender(mpsc::UnboundedSender<Vec<u8>>);

/// The receiving half of a channel.
pub struct Receiver(mpsc::Receiver<io::Result<Vec<u8>>>);

fn too_large(len: usize) -> io::Error {
    let cause =
        format!("a message of {len} bytes is beyond the limit of {} MiB", LARGEST_MESSAGE >> 20);
    io::Error::new(io::ErrorKind::InvalidData, cause)
}

fn hung_up() -> io::Error {
    io::Error::new(io::ErrorKind::BrokenPipe, "the connection has closed")
}

impl Sender {
    /// Queues `message` for sending. The call never blocks.
    pub fn send(&self, message: &impl Serialize) -> io::Result<()> {
        let mut bytes = vec![0; 4];
        serde_json::to_writer(&mut bytes, message)?;
        let len = Some(bytes.len() - 4).filter(|&len| len <= LARGEST_MESSAGE);
        let len = len.ok_or_else(|| too_large(bytes.len()))? as u32;
        bytes[..4].copy_from_slice(&len.to_be_bytes());
        self.0.send(bytes).map_err(|_| hung_up())
    }
}

impl Receiver {
    /// Waits for the next message. Call it on a thread that runs no runtime.
    pub fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        Ok(serde_json::from_slice(&self.0.blocking_recv().ok_or_else(hung_up)??)?)
    }
}

/// Returns both halves of a channel, and the future that carries their messages over `stream` until either end closes.
fn over(stream: impl Stream) -> (Sender, Receiver, impl Future<Output = ()>) {
    let ((sender, mut said), (heard, receiver)) =
        (mpsc::unbounded_channel::<Vec<u8>>(), mpsc::channel(UNHEARD));
    let (reader, mut writer) = tokio::io::split(stream);
    let write = async move {
        while let Some(bytes) = timeout(HEARTBEAT, said.recv()).await.unwrap_or(Some(vec![0; 4])) {
            for part in bytes.chunks(1 << 16) {
                timeout(SILENCE, writer.write_all(part)).await??;
            }
            timeout(SILENCE, writer.flush()).await??;
        }
        timeout(SILENCE, writer.shutdown()).await?
    };
    let read = async move {
        let mut reader = BufReader::new(reader);
        loop {
            let message = read_message(&mut reader).await;
            let is_last = message.is_err();
            let is_heartbeat = message.as_ref().is_ok_and(Vec::is_empty);
            // Reading goes on without a receiver, so that the messages still to be sent get through.
            if !is_heartbeat {
                let _ = heard.send(message).await;
            }
            if is_last {
                return;
            }
        }
    };
    let carry = async {
        let mut read = std::pin::pin!(read);
        tokio::select! {
            // What the other end sent before it closed must still be received.
            written = write => if written.is_err() { _ = timeout(HEARTBEAT, read).await },
            () = &mut read => {}
        }
    };
    (Sender(sender), Receiver(receiver), carry)
}

async fn read_message(reader: &mut (impl AsyncReadExt + Unpin)) -> io::Result<Vec<u8>> {
    let len = timeout(SILENCE, reader.read_u32()).await?.map_err(|_| hung_up())? as usize;
    if len > LARGEST_MESSAGE {
        return Err(too_large(len));
    }
    // Memory is taken only for what has really come.
    let (mut bytes, mut rest) = (Vec::new(), reader.take(len as u64));
    while bytes.len() < len {
        if timeout(SILENCE, rest.read_buf(&mut bytes)).await?? == 0 {
            return Err(hung_up());
        }
    }
    Ok(bytes)
}

/// Returns the part of an API by which processes join. `welcome` gets each new channel on a thread of its own.
pub fn api(welcome: impl Fn(Sender, Receiver) + Clone + Send + Sync + 'static) -> axum::Router {
    let join = async move |mut request: Request| {
        if request.headers().get(header::UPGRADE).is_none_or(|version| version != VERSION) {
            let cause =
                format!("the daemon is {VERSION}; install the same version on all machines");
            return (StatusCode::UPGRADE_REQUIRED, cause).into_response();
        }
        let upgraded = hyper::upgrade::on(&mut request);
        tokio::spawn(async move {
            let Ok(stream) = upgraded.await else { return };
            let (sender, receiver, carry) = over(TokioIo::new(stream));
            if std::thread::Builder::new().spawn(move || welcome(sender, receiver)).is_ok() {
                carry.await;
            }
        });
        let headers = [(header::CONNECTION, "upgrade"), (header::UPGRADE, VERSION)];
        (StatusCode::SWITCHING_PROTOCOLS, headers).into_response()
    };
    axum::Router::new().route(PATH, get(join))
}

/// Joins the daemon that `dialer` leads to. If either end refuses the other, the error is `PermissionDenied`.
pub fn join(dialer: &Dialer) -> io::Result<(Sender, Receiver)> {
    let runtime = http::runtime()?;
    let stream = runtime.block_on(async { timeout(CONNECTING, upgrade(dialer)).await? });
    let stream = stream.map_err(|error| match tls::is_refusal(&error) {
        true => {
            let cause = "its certificates and these are not of one set; copy `ca.pem` and `client.pem` from its folder";
            io::Error::new(io::ErrorKind::PermissionDenied, cause)
        }
        false => error,
    })?;
    let (sender, receiver, carry) = over(stream);
    std::thread::Builder::new().name("channel".into()).spawn(move || runtime.block_on(carry))?;
    Ok((sender, receiver))
}

async fn upgrade(dialer: &Dialer) -> io::Result<TokioIo<hyper::upgrade::Upgraded>> {
    let stream = TokioIo::new(dialer.connect().await?);
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(stream).await.map_err(io::Error::other)?;
    tokio::spawn(connection.with_upgrades());
    let request = hyper::Request::get(PATH).header(header::HOST, tls::SERVER_NAME);
    let request = request.header(header::CONNECTION, "upgrade").header(header::UPGRADE, VERSION);
    let request = request.body(Empty::<bytes::Bytes>::new()).map_err(io::Error::other)?;
    let response = sender.send_request(request).await.map_err(io::Error::other)?;
    if response.status() != StatusCode::SWITCHING_PROTOCOLS {
        let (status, body) =
            (response.status(), Limited::new(response.into_body(), 4096).collect().await);
        let body = body.map(|body| String::from_utf8_lossy(&body.to_bytes()).into_owned());
        let cause = body
            .ok()
            .filter(|text| !text.is_empty())
            .unwrap_or_else(|| format!("it answers {status}"));
        return Err(io::Error::new(io::ErrorKind::PermissionDenied, cause));
    }
    hyper::upgrade::on(response).await.map(TokioIo::new).map_err(io::Error::other)
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::os::unix::net::UnixStream;

    use super::*;

    /// Returns one end of a channel, and the socket at its other end.
    fn pair() -> (Sender, Receiver, UnixStream) {
        let ((ours, theirs), runtime) = (UnixStream::pair().unwrap(), http::runtime().unwrap());
        ours.set_nonblocking(true).unwrap();
        let (sender, receiver, carry) =
            over(runtime.block_on(async { tokio::net::UnixStream::from_std(ours).unwrap() }));
        std::thread::spawn(move || runtime.block_on(carry));
        (sender, receiver, theirs)
    }

    #[test]
    fn heartbeats_are_not_heard_and_an_overlong_message_ends_it_unread() {
        let (_sender, mut receiver, mut other) = pair();
        other.write_all(b"\0\0\0\0\0\0\0\x0242\x10\0\0\x01").unwrap();
        assert_eq!(receiver.receive::<u8>().unwrap(), 42);
        assert!(
            receiver
                .receive::<u8>()
                .unwrap_err()
                .to_string()
                .contains("268435457 bytes is beyond the limit")
        );
        assert_eq!(receiver.receive::<u8>().unwrap_err().kind(), io::ErrorKind::BrokenPipe);
    }

    #[test]
    fn what_was_said_before_hanging_up_gets_there() {
        let ((sender, receiver, mut other), mut bytes) = (pair(), Vec::new());
        sender.send(&"bye").unwrap();
        drop((sender, receiver));
        other.read_to_end(&mut bytes).unwrap();
        assert!(bytes.ends_with(b"\0\0\0\x05\"bye\""), "{bytes:?}");
    }
}
