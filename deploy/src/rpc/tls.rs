//! Mutual TLS for the control channel, and the certificates for it.
//!
//! Each set of certificates has an authority of its own, whose key is thrown away. Only the daemon's certificate is
//! valid for a server, and only the client certificate for a client, so no router can pose as the daemon. The daemon's
//! certificate names no address.

use std::fs::{DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyPair, KeyUsagePurpose,
};
use tokio_rustls::rustls::crypto::{CryptoProvider, ring};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector};

/// The name in the daemon's certificate.
pub(crate) const SERVER_NAME: &str = "xorfabric-control";
/// The file of the authority's certificate, which both ends need.
pub const AUTHORITY: &str = "ca.pem";
/// The file of the daemon's certificate and key.
pub(crate) const SERVER: &str = "control.pem";
/// The file of every client's certificate and key.
pub const CLIENT: &str = "client.pem";

/// Writes a new set of certificates into `folder`, readable by its owner alone. No existing file is replaced.
pub fn make_certificates(folder: &Path) -> io::Result<()> {
    let files = issue().map_err(io::Error::other)?;
    if let Some((name, _)) =
        files.iter().find(|(name, _)| folder.join(name).symlink_metadata().is_ok())
    {
        return Err(io::Error::new(
            io::ErrorKind::AlreadyExists,
            format!("it has a {name} already"),
        ));
    }
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    files.iter().try_for_each(|(name, text)| {
        let mut file =
            File::options().write(true).create_new(true).mode(0o600).open(folder.join(name))?;
        file.write_all(text.as_bytes())
    })
}

fn issue() -> Result<[(&'static str, String); 3], rcgen::Error> {
    let named = |name: &str| {
        let mut params = CertificateParams::new([name.to_owned()])?;
        params.distinguished_name.push(DnType::CommonName, name);
        Ok::<_, rcgen::Error>(params)
    };
    let mut params = named("xorfabric-authority")?;
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    let authority = CertifiedIssuer::self_signed(params, KeyPair::generate()?)?;
    let leaf = |name, purpose| {
        let (mut params, key) = (named(name)?, KeyPair::generate()?);
        (params.extended_key_usages, params.use_authority_key_identifier_extension) =
            (vec![purpose], true);
        Ok::<_, rcgen::Error>(params.signed_by(&key, &authority)?.pem() + &key.serialize_pem())
    };
    Ok([
        (AUTHORITY, authority.pem()),
        (SERVER, leaf(SERVER_NAME, ExtendedKeyUsagePurpose::ServerAuth)?),
        (CLIENT, leaf("xorfabric-client", ExtendedKeyUsagePurpose::ClientAuth)?),
    ])
}

#[expect(
    deprecated,
    reason = "it lacks only post-quantum key exchange, and the other is a large C build"
)]
fn provider() -> Arc<CryptoProvider> {
    ring::default_provider().into()
}

type Identity = (Vec<CertificateDer<'static>>, PrivateKeyDer<'static>);

/// Returns the authority in `folder`, and the certificates and the key in that folder's file `own`.
fn read(folder: &Path, own: &str) -> io::Result<(Arc<RootCertStore>, Identity)> {
    let [authority, own] = [AUTHORITY, own].map(|name| folder.join(name));
    let failed = |path: &Path, error: &dyn std::fmt::Display| {
        io::Error::other(format!("cannot read {}: {error}", path.display()))
    };
    let first = |path| CertificateDer::from_pem_file(path).map_err(|error| failed(path, &error));
    let mut roots = RootCertStore::empty();
    roots.add(first(&authority)?).map_err(|error| failed(&authority, &error))?;
    let chain = CertificateDer::pem_file_iter(&own).and_then(Iterator::collect);
    let identity = chain.and_then(|chain| Ok((chain, PrivateKeyDer::from_pem_file(&own)?)));
    Ok((roots.into(), identity.map_err(|error| failed(&own, &error))?))
}

/// Returns an acceptor that admits only clients with a certificate of the authority in `folder`.
pub(crate) fn acceptor(folder: &Path) -> io::Result<TlsAcceptor> {
    let (roots, (chain, key)) = read(folder, SERVER)?;
    let clients = WebPkiClientVerifier::builder_with_provider(roots, provider())
        .build()
        .map_err(io::Error::other)?;
    let config =
        ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
    let config = config
        .map_err(io::Error::other)?
        .with_client_cert_verifier(clients)
        .with_single_cert(chain, key);
    Ok(Arc::new(config.map_err(io::Error::other)?).into())
}

pub(crate) fn connector(folder: &Path) -> io::Result<TlsConnector> {
    let (roots, (chain, key)) = read(folder, CLIENT)?;
    let config =
        ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
    let config = config
        .map_err(io::Error::other)?
        .with_root_certificates(roots)
        .with_client_auth_cert(chain, key);
    Ok(Arc::new(config.map_err(io::Error::other)?).into())
}

/// Returns whether `error`, or anything that caused it, is one end's refusal of the other.
pub(crate) fn is_refusal(error: &(dyn std::error::Error + 'static)) -> bool {
    let inner = error.downcast_ref::<io::Error>().and_then(io::Error::get_ref);
    error.is::<tokio_rustls::rustls::Error>()
        || inner.is_some_and(|inner| is_refusal(inner))
        || error.source().is_some_and(is_refusal)
}
