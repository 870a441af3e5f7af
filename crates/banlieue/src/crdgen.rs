//! Writes the generated files, or checks that they are current.

use std::fs;
use std::path::{Path, PathBuf};

use banlieue_api::{crd, reference};

const CRD_FOLDERS: [&str; 2] = ["crds", "deploy/helm/banlieue/crds"];
const NOTICE: &str = "Written by `banlieue crdgen`; edit the types in crates/api.";

pub fn run(root: &Path, check: bool) -> Result<(), String> {
    let crds = crd::all();
    let mut files =
        vec![(root.join("docs/api.md"), format!("<!-- {NOTICE} -->\n{}", reference::page(&crds)))];
    for crd in &crds {
        let yaml = serde_saphyr::to_string(crd).map_err(|error| error.to_string())?;
        let name = crd["metadata"]["name"].as_str().unwrap_or_default();
        files.extend(CRD_FOLDERS.map(|folder| {
            (root.join(format!("{folder}/{name}.yaml")), format!("# {NOTICE}\n{yaml}"))
        }));
    }
    if check {
        return verify(root, &files);
    }
    files.iter().try_for_each(|(path, text)| {
        let written =
            fs::create_dir_all(path.parent().unwrap_or(root)).and_then(|()| fs::write(path, text));
        written.map_err(|error| format!("cannot write {}: {error}", path.display()))
    })
}

fn verify(root: &Path, files: &[(PathBuf, String)]) -> Result<(), String> {
    if let Some((path, _)) =
        files.iter().find(|(path, text)| fs::read_to_string(path).ok().as_ref() != Some(text))
    {
        return Err(format!("{} is out of date; run make generate", path.display()));
    }
    let mut present = CRD_FOLDERS
        .iter()
        .flat_map(|folder| fs::read_dir(root.join(folder)))
        .flatten()
        .flatten()
        .map(|entry| entry.path());
    match present.find(|found| files.iter().all(|(path, _)| path != found)) {
        Some(extra) => Err(format!("{} is not generated; remove it", extra.display())),
        None => Ok(()),
    }
}
