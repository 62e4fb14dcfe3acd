//! TLS settings from files: whom a side shows itself as, and whom it trusts.

use std::path::Path;
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WebPkiServerVerifier, verify_server_name};
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{
    CertificateError, ClientConfig, ConfigBuilder, ConfigSide, DigitallySignedStruct, Error,
    RootCertStore, ServerConfig, SignatureScheme, SupportedCipherSuite, WantsVerifier,
    WantsVersions,
};
use x509_cert::Certificate;
use x509_cert::der::{Decode, Encode};
use x509_cert::ext::pkix::SubjectAltName;
use x509_cert::ext::pkix::name::GeneralName;

use super::pem::{read_certificates, read_key};
use crate::settings::Invalid;

fn provider() -> Arc<CryptoProvider> {
    let mut provider = aws_lc_rs::default_provider();
    // AES-128 comes first, as in browsers and Go. It takes a fifth less time than AES-256.
    let key_len = |suite: &SupportedCipherSuite| match suite {
        SupportedCipherSuite::Tls13(suite) => suite.aead_alg.key_len(),
        SupportedCipherSuite::Tls12(suite) => suite.aead_alg.key_block_shape().enc_key_len,
    };
    provider.cipher_suites.sort_by_key(key_len);
    provider.into()
}

fn builder<Side: ConfigSide>(
    start: fn(Arc<CryptoProvider>) -> ConfigBuilder<Side, WantsVersions>,
) -> ConfigBuilder<Side, WantsVerifier> {
    let builder = start(provider()).with_safe_default_protocol_versions();
    builder.expect("the default provider has the default versions")
}

/// The key is matched here and not by the library, which cannot read a version 1 certificate.
fn certify(chain: Vec<CertificateDer<'static>>, path: &Path) -> Result<SingleCertAndKey, String> {
    let file = path.display();
    let key = provider().key_provider.load_private_key(read_key(path)?).map_err(|_| {
        format!("{file} holds no usable key: RSA of 2,048 bits or more, ECDSA or Ed25519")
    })?;
    let fits = |der: &CertificateDer<'_>| {
        let public = Certificate::from_der(der)
            .and_then(|it| it.tbs_certificate().subject_public_key_info().to_der());
        key.public_key().is_none_or(|own| public.is_ok_and(|public| public == *own))
    };
    match chain.iter().position(fits) {
        Some(0) => Ok(CertifiedKey::new(chain, key).into()),
        Some(_) => Err(format!("the certificate for {file} must come first in its chain")),
        None => Err(format!("{file} is not the key of that certificate")),
    }
}

fn authorities(path: &Path) -> Result<(RootCertStore, Vec<CertificateDer<'static>>), String> {
    let (mut roots, all) = (RootCertStore::empty(), read_certificates(path)?);
    for (number, certificate) in (1..).zip(&all) {
        let unusable = |_| format!("{}: certificate {number} is unusable", path.display());
        roots.add(certificate.clone()).map_err(unusable)?;
    }
    Ok((roots, all))
}

/// A server's settings. With `client_ca` it demands a certificate from each client.
pub fn server_config(
    chain: &Path,
    key: &Path,
    client_ca: Option<&Path>,
) -> Result<Arc<ServerConfig>, Invalid> {
    let blame = |name: &'static str| move |reason| Invalid { name: name.to_owned(), reason };
    let chain = read_certificates(chain).map_err(blame("client_tls_cert"))?;
    let certified = certify(chain, key).map_err(blame("client_tls_key"))?;
    let verifier = client_ca.map_or(Ok(WebPkiClientVerifier::no_client_auth()), |path| {
        let roots = authorities(path)?.0.into();
        let verifier = WebPkiClientVerifier::builder_with_provider(roots, provider()).build();
        verifier.map_err(|error| error.to_string())
    });
    let mut config = builder(ServerConfig::builder_with_provider)
        .with_client_cert_verifier(verifier.map_err(blame("client_tls_ca"))?)
        .with_cert_resolver(Arc::new(certified));
    config.ignore_client_order = true;
    Ok(config.into())
}

/// A client's settings. It trusts what is in `ca`, or else the system's authorities, and can show
/// a certificate chain with its key.
pub fn client_config(
    ca: Option<&Path>,
    identity: Option<(&Path, &Path)>,
) -> Result<Arc<ClientConfig>, String> {
    let (roots, listed) = ca.map_or_else(system_authorities, authorities)?;
    let chains = WebPkiServerVerifier::builder_with_provider(roots.into(), provider()).build();
    let trust = Trust { chains: chains.map_err(|error| error.to_string())?, listed };
    let builder = builder(ClientConfig::builder_with_provider)
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(trust));
    Ok(Arc::new(match identity {
        None => builder.with_no_client_auth(),
        Some((chain, key)) => {
            builder.with_client_cert_resolver(Arc::new(certify(read_certificates(chain)?, key)?))
        }
    }))
}

fn system_authorities() -> Result<(RootCertStore, Vec<CertificateDer<'static>>), String> {
    let (mut roots, found) = (RootCertStore::empty(), rustls_native_certs::load_native_certs());
    roots.add_parsable_certificates(found.certs.iter().cloned());
    if roots.is_empty() {
        let cause = found.errors.first().map_or(String::new(), |error| format!(" ({error})"));
        return Err(format!("the system has no certificate authorities{cause}: give --tls-ca"));
    }
    Ok((roots, found.certs))
}

/// The usual checks, and also a server that shows one of the trusted certificates itself.
/// `openssl req -x509` marks those as authorities, which the usual checks refuse for a server.
#[derive(Debug)]
struct Trust {
    chains: Arc<WebPkiServerVerifier>,
    listed: Vec<CertificateDer<'static>>,
}

impl ServerCertVerifier for Trust {
    fn verify_server_cert(
        &self,
        shown: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if !self.listed.contains(shown) {
            return self.chains.verify_server_cert(shown, intermediates, name, ocsp, now);
        }
        verify_server_name(&ParsedCertificate::try_from(shown)?, name)?;
        let parsed = Certificate::from_der(shown).map_err(|_| CertificateError::BadEncoding)?;
        let validity = parsed.tbs_certificate().validity();
        if now.as_secs() < validity.not_before.to_unix_duration().as_secs() {
            Err(CertificateError::NotValidYet.into())
        } else if now.as_secs() > validity.not_after.to_unix_duration().as_secs() {
            Err(CertificateError::Expired.into())
        } else {
            Ok(ServerCertVerified::assertion())
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        shown: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.chains.verify_tls12_signature(message, shown, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        shown: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.chains.verify_tls13_signature(message, shown, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.chains.supported_verify_schemes()
    }
}

/// What a certificate calls its holder: its e-mail addresses, DNS names and URIs, then its subject.
pub(super) fn names(der: &[u8]) -> Vec<String> {
    let Ok(certificate) = Certificate::from_der(der) else { return Vec::new() };
    let certificate = certificate.tbs_certificate();
    let others = certificate.get_extension::<SubjectAltName>().ok().flatten();
    let others = others.into_iter().flat_map(|(_, names)| names.0).filter_map(|name| match name {
        GeneralName::Rfc822Name(name)
        | GeneralName::DnsName(name)
        | GeneralName::UniformResourceIdentifier(name) => Some(name.to_string()),
        _ => None,
    });
    others.chain([certificate.subject().to_string()]).collect()
}

/// Why a handshake failed, in plain words.
pub(super) fn explain(error: &Error) -> String {
    use CertificateError::{Other, UnknownIssuer};
    // The library gives these causes only as text.
    let is = |cause: &str| format!("{error:?}").contains(cause);
    match error {
        Error::InvalidCertificate(UnknownIssuer | CertificateError::BadSignature) => {
            "its certificate is not from a trusted authority, or lacks its intermediate".into()
        }
        Error::InvalidCertificate(Other(_)) if is("UnsupportedCertVersion") => {
            "its certificate is X.509 version 1: issue it again with a subjectAltName".into()
        }
        Error::InvalidCertificate(Other(_)) if is("CaUsedAsEndEntity") => {
            "its certificate is self-signed or an authority's own, and is not trusted".into()
        }
        Error::NoCertificatesPresented => "it showed no certificate".into(),
        Error::AlertReceived(rustls::AlertDescription::CertificateRequired) => {
            "it requires a client certificate".into()
        }
        Error::AlertReceived(alert) => format!("it broke off with the TLS alert {alert:?}"),
        Error::InvalidMessage(_) => "it does not speak TLS".into(),
        other => other.to_string(),
    }
}
