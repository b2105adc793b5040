//! Verification of a map against its MD5 checksum in EMDB's holdings file.
//!
//! EMDB does not document whether a checksum covers the gzip file or its uncompressed content, so either is accepted.

use std::io::{self, Read, Write};
use std::sync::atomic::{AtomicBool, Ordering};

use flate2::write::MultiGzDecoder;
use md5::{Digest, Md5};

use crate::error::{Result, ensure};

/// Neither a map file nor its uncompressed content has the expected checksum.
#[derive(Debug, thiserror::Error)]
#[error("the MD5 checksum is {actual_md5}, expected {expected_md5} from EMDB's holdings file")]
pub(crate) struct ChecksumMismatch {
    actual_md5: String,
    expected_md5: String,
}

/// Hashing the content decompresses a map a second time, so it is enabled only once a checksum has matched the content.
#[derive(Default)]
pub(super) struct ChecksumVerifier {
    has_matched_content: AtomicBool,
}

impl ChecksumVerifier {
    /// Calls `read` with the value of `hashes_content` for [`Self::verify_body`], and again with true after a mismatch.
    pub fn read_with_retry<T>(&self, mut read: impl FnMut(bool) -> Result<T>) -> Result<T> {
        let hashes_content = self.has_matched_content.load(Ordering::Relaxed);
        match read(hashes_content) {
            Err(error) if !hashes_content && error.is::<ChecksumMismatch>() => read(true),
            result => result,
        }
    }

    /// Passes `body` to `consume`, and then fails with a [`ChecksumMismatch`] unless it has `expected_md5`.
    pub fn verify_body<T>(
        &self,
        body: &mut dyn Read,
        expected_md5: Option<&str>,
        hashes_content: bool,
        consume: impl FnOnce(&mut dyn Read) -> Result<T>,
    ) -> Result<T> {
        let Some(expected_md5) = expected_md5 else { return consume(body) };
        let content_hasher = hashes_content.then(|| MultiGzDecoder::new(Md5Writer::default()));
        let mut reader = Md5Reader { body, file_hasher: Md5Writer::default(), content_hasher };
        let value = consume(&mut reader)?;
        io::copy(&mut reader, &mut io::sink())?;
        let actual_md5 = reader.file_hasher.format_digest();
        let content_md5 = reader.content_hasher.and_then(|decoder| decoder.finish().ok()).map(Md5Writer::format_digest);
        let is_content_match = content_md5.as_deref() == Some(expected_md5);
        self.has_matched_content.fetch_or(is_content_match, Ordering::Relaxed);
        ensure!(
            is_content_match || actual_md5 == expected_md5,
            Fetch,
            ChecksumMismatch { actual_md5, expected_md5: expected_md5.to_owned() }
        );
        Ok(value)
    }
}

struct Md5Reader<'a> {
    body: &'a mut dyn Read,
    file_hasher: Md5Writer,
    /// `None` if the content is not hashed, or if `body` is not valid gzip.
    content_hasher: Option<MultiGzDecoder<Md5Writer>>,
}

impl Read for Md5Reader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let byte_count = self.body.read(buffer)?;
        self.file_hasher.write_all(&buffer[..byte_count])?;
        self.content_hasher.take_if(|decoder| decoder.write_all(&buffer[..byte_count]).is_err());
        Ok(byte_count)
    }
}

#[derive(Default)]
struct Md5Writer(Md5);

impl Md5Writer {
    fn format_digest(self) -> String {
        format!("{:032x}", u128::from_be_bytes(self.0.finalize().into()))
    }
}

impl Write for Md5Writer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
