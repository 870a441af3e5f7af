//! Writes small ISO images.

use std::io::Cursor;

use banlieue_api::condition::{Problem, Reason};
use hadris_iso::joliet::JolietLevel;
use hadris_iso::read::PathSeparator;
use hadris_iso::write::options::{CreationFeatures, IsoFormatOptions};
use hadris_iso::write::{InputEntry, InputTree, IsoImageWriter};

const SECTOR: usize = 2048;
/// Guests read ahead, and some report errors if that runs past the end of the disc.
const PADDING: usize = 150 * SECTOR;

pub fn write(label: &str, files: &[(&str, &String)]) -> Result<Vec<u8>, Problem> {
    let entries =
        files.iter().map(|(name, content)| InputEntry::file(*name, content.as_bytes())).collect();
    let options = IsoFormatOptions {
        volume_name: label.into(),
        system_id: None,
        volume_set_id: None,
        publisher_id: None,
        preparer_id: None,
        application_id: None,
        sector_size: SECTOR,
        features: CreationFeatures::joliet(JolietLevel::Level3),
        path_separator: PathSeparator::ForwardSlash,
        strict_charset: false,
    };
    let content: usize = files.iter().map(|(_, content)| content.len()).sum();
    let mut image = Cursor::new(vec![0; content + PADDING]);
    IsoImageWriter::create(
        &mut image,
        InputTree::new(PathSeparator::ForwardSlash, entries),
        options,
    )
    .map_err(|error| {
        Problem::new(Reason::ProvisionFailed, format!("cannot write the guest's CD: {error}"))
    })?;
    let mut image = image.into_inner();
    image.resize(image.len().next_multiple_of(SECTOR), 0);
    Ok(image)
}
