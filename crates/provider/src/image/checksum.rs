//! Compares a file with the checksum of its source.

use ring::digest::{Context, SHA256, SHA512};

pub struct Checksum(Option<(Context, String)>);

impl Checksum {
    pub fn new(expected: Option<&str>) -> Self {
        Self(expected.map(|text| {
            (
                Context::new(if text.starts_with("sha512:") { &SHA512 } else { &SHA256 }),
                text.to_lowercase(),
            )
        }))
    }

    pub fn update(&mut self, bytes: &[u8]) {
        if let Some((digest, _)) = &mut self.0 {
            digest.update(bytes);
        }
    }

    pub fn verify(self) -> Result<(), String> {
        let Some((digest, expected)) = self.0 else { return Ok(()) };
        let digest = digest.finish();
        let hex: String = digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
        let found = format!("sha{}:{hex}", digest.as_ref().len() * 8);
        if found == expected {
            return Ok(());
        }
        Err(format!(
            "the file's checksum is {found}, and not the source's; check both the checksum and importFrom"
        ))
    }
}
