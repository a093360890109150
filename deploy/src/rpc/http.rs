//! HTTP over Unix sockets that only their owner can open.

use std::io;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::http::request::Builder;
use hyper_util::rt::TokioIo;
use serde::Serialize;
use serde::de::DeserializeOwned;
use socket2::{Domain, SockAddr, Socket, Type};

/// Returns a runtime for the calling thread alone. No API here has work for a second thread.
pub fn runtime() -> io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()
}

/// Listens at `path`, replacing a socket there only if nothing listens on it.
pub fn listen(path: &Path) -> io::Result<UnixListener> {
    let is_socket = path.symlink_metadata().is_ok_and(|found| found.file_type().is_socket());
    let refused = |error: io::Error| error.kind() == io::ErrorKind::ConnectionRefused;
    if is_socket && UnixStream::connect(path).is_err_and(refused) {
        std::fs::remove_file(path)?;
    }
    let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
    // Linux gives the file the socket's mode, so at no moment can anyone else connect.
    rustix::fs::fchmod(&socket, rustix::fs::Mode::RUSR | rustix::fs::Mode::WUSR)?;
    socket.bind(&SockAddr::unix(path)?)?;
    socket.listen(128)?;
    Ok(socket.into())
}

/// Serves `api` until `stop` completes. Requests that are under way then are cut off.
pub async fn serve(
    listener: UnixListener,
    api: axum::Router,
    stop: impl Future<Output = ()>,
) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    let serving = axum::serve(tokio::net::UnixListener::from_std(listener)?, api);
    tokio::select! {
        result = serving.into_future() => result,
        () = stop => Ok(()),
    }
}

/// Catches SIGINT and SIGTERM from now on, and returns a future that completes on either.
pub fn termination() -> io::Result<impl Future<Output = ()>> {
    use tokio::signal::unix::{SignalKind, signal};
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}

/// Sends a GET request for `path`, and returns the body as a stream. The body of a failure becomes the error.
pub async fn get(stream: UnixStream, path: &str) -> io::Result<Incoming> {
    send(stream, hyper::Request::get(path), Bytes::new()).await
}

async fn send(stream: UnixStream, request: Builder, body: Bytes) -> io::Result<Incoming> {
    stream.set_nonblocking(true)?;
    let stream = TokioIo::new(tokio::net::UnixStream::from_std(stream)?);
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(stream).await.map_err(io::Error::other)?;
    tokio::spawn(connection);
    let request = request.header(hyper::header::HOST, "localhost");
    let request = request.body(Full::new(body)).map_err(io::Error::other)?;
    let response = sender.send_request(request).await.map_err(io::Error::other)?;
    if response.status().is_success() {
        return Ok(response.into_body());
    }
    let body = response.into_body().collect().await.map_err(io::Error::other)?;
    Err(io::Error::other(String::from_utf8_lossy(&body.to_bytes())))
}

/// Sends a GET request for `path`, and parses the response as JSON.
pub async fn get_json<T: DeserializeOwned>(stream: UnixStream, path: &str) -> io::Result<T> {
    read_json(get(stream, path).await?).await
}

/// Posts `value` to `path` as JSON, and parses the response as JSON.
pub async fn post_json<T: DeserializeOwned>(
    stream: UnixStream,
    path: &str,
    value: &impl Serialize,
) -> io::Result<T> {
    read_json(post(stream, path, value).await?).await
}

/// Posts `value` to `path` as JSON, and returns the response's body as a stream.
pub async fn post(stream: UnixStream, path: &str, value: &impl Serialize) -> io::Result<Incoming> {
    let request =
        hyper::Request::post(path).header(hyper::header::CONTENT_TYPE, "application/json");
    send(stream, request, serde_json::to_vec(value)?.into()).await
}

async fn read_json<T: DeserializeOwned>(body: Incoming) -> io::Result<T> {
    Ok(serde_json::from_slice(&body.collect().await.map_err(io::Error::other)?.to_bytes())?)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn a_socket_is_private_and_replaces_only_a_dead_one() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("socket");
        let first = listen(&path).unwrap();
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
        assert_eq!(listen(&path).unwrap_err().kind(), io::ErrorKind::AddrInUse);
        drop(first);
        listen(&path).unwrap();

        let file = folder.path().join("file");
        std::fs::write(&file, "kept").unwrap();
        assert!(listen(&file).is_err());
        assert_eq!(std::fs::read(&file).unwrap(), b"kept");
    }
}
