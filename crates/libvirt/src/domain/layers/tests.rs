use super::*;

const BASE: &str = "/pool/banlieue-0123456789abcdef0123-disk-os.qcow2";

/// One disk on a host that does as QEMU does. A file has its backing file, and the writes in it.
struct Host {
    files: BTreeMap<String, (Option<String>, BTreeSet<u32>)>,
    top: String,
    layers: Layers,
    made: u32,
}

impl Host {
    fn new() -> Self {
        let files = BTreeMap::from([(BASE.into(), Default::default())]);
        Self { files, top: BASE.into(), layers: Layers::default(), made: 0 }
    }

    fn chain(&self, top: &str) -> Vec<String> {
        std::iter::successors(Some(top.to_owned()), |path| self.files[path].0.clone()).collect()
    }

    fn chains(&self) -> [Chain; 1] {
        [Chain { files: self.chain(&self.top), is_whole: true }]
    }

    fn content(&self, top: &str) -> BTreeSet<u32> {
        self.chain(top).iter().flat_map(|path| self.files[path].1.clone()).collect()
    }

    fn write(&mut self) {
        self.made += 1;
        self.files.get_mut(&self.top).unwrap().1.insert(self.made);
    }

    /// The record also goes through its stored form.
    fn settle(&mut self) {
        let uuid = uuid::Uuid::nil();
        let record = self.layers.qualified(uuid);
        let xml = format!("<domain><uuid>{uuid}</uuid><metadata>{record}</metadata></domain>");
        self.layers = Layers::read(crate::xml::parse(&xml).unwrap().root_element()).unwrap();
        self.layers.settle(&self.chains());
    }

    fn overlay(&mut self, parent: &str, is_attached: bool) {
        self.made += 1;
        let name = overlay_name("banlieue-0123456789abcdef0123-", "os", &self.made.to_string());
        let overlay = format!("/pool/{name}");
        let chain = self.chain(&self.top);
        let drive = Drive::with_files(&Vec::from_iter(chain.iter().map(String::as_str)), "");
        self.layers.add_overlay(&drive, "os", &overlay, parent);
        self.files.insert(overlay.clone(), (Some(parent.into()), BTreeSet::new()));
        if is_attached {
            self.top = overlay;
        }
    }

    fn take(&mut self, name: &str, is_finished: bool) {
        let files = vec![self.top.clone()];
        self.overlay(&self.top.clone(), is_finished);
        self.layers.snapshots.insert(name.into(), Snapshot { files, is_damaged: false });
        self.settle();
    }

    fn commit(&mut self, layer: &str, parent: &str, is_finished: bool) {
        let writes = self.files[layer].1.clone();
        self.files.get_mut(parent).unwrap().1.extend(writes);
        let above = self.chain(&self.top).into_iter().take_while(|it| it != layer).last();
        match above {
            _ if !is_finished => {}
            Some(above) => self.files.get_mut(&above).unwrap().0 = Some(parent.into()),
            None => self.top = parent.into(),
        }
    }

    /// Gives whether there was anything to do.
    fn consolidate(&mut self, is_finished: bool) -> bool {
        let garbage = self.layers.garbage(&self.chains());
        for path in &garbage {
            self.files.remove(path);
            self.layers.files.remove(path);
        }
        let job = self.layers.job(&self.chains());
        if let Some(Job::Merge { layer, parent, .. }) = &job {
            self.layers.files.get_mut(layer).unwrap().is_merging = true;
            self.commit(layer, parent, is_finished);
        }
        self.settle();
        job.is_some() || !garbage.is_empty()
    }
}

#[test]
fn no_history_changes_a_snapshot_or_loses_a_write_and_all_is_merged_in_the_end() {
    for seed in 0..300 {
        let random = &mut fastrand::Rng::with_seed(seed);
        let mut host = Host::new();
        let mut taken = BTreeMap::<String, BTreeSet<u32>>::new();
        for step in 0..40 {
            host.write();
            let mut expected = host.content(&host.top);
            let chosen = random.choice(Vec::from_iter(taken.keys().cloned()));
            let is_finished = random.u8(..4) > 0;
            match (random.u8(..6), chosen) {
                (0 | 1, _) => {
                    let name = step.to_string();
                    host.take(&name, is_finished);
                    assert_eq!(host.layers.snapshots[&name].is_damaged, !is_finished);
                    match is_finished {
                        true => drop(taken.insert(name, expected.clone())),
                        false => drop(host.layers.snapshots.remove(&name)),
                    }
                }
                (2, Some(name)) => {
                    host.overlay(&host.layers.snapshots[&name].files[0].clone(), is_finished);
                    expected = if is_finished { taken[&name].clone() } else { expected };
                }
                (3, Some(name)) => drop((taken.remove(&name), host.layers.snapshots.remove(&name))),
                _ => drop(host.consolidate(is_finished)),
            }
            host.settle();
            assert_eq!(host.content(&host.top), expected, "seed {seed}");
            for (name, content) in &taken {
                let Snapshot { files, is_damaged } = &host.layers.snapshots[name];
                assert_eq!(
                    (&host.content(&files[0]), is_damaged),
                    (content, &false),
                    "seed {seed}"
                );
            }
        }
        let expected = host.content(&host.top);
        host.layers.snapshots.clear();
        while host.consolidate(true) {}
        assert_eq!((host.content(BASE), host.files.len()), (expected, 1), "seed {seed}");
        assert!(host.layers.is_empty());
    }
}

#[test]
fn a_snapshot_that_someone_has_committed_into_is_damaged_for_good() {
    for depth in [0, 1] {
        let mut host = Host::new();
        host.take("first", true);
        host.take("second", true);
        let chain = host.chain(&host.top);
        host.commit(&chain[depth], &chain[depth + 1], true);
        host.settle();
        host.take("third", true);
        let damaged = ["first", "second"].map(|name| host.layers.snapshots[name].is_damaged);
        assert_eq!(damaged, [depth == 1, true]);
        assert!(!host.layers.snapshots["third"].is_damaged);
    }
}

#[test]
fn a_disk_that_someone_has_detached_or_put_an_overlay_on_is_left_alone() {
    let mut host = Host::new();
    host.take("first", true);
    host.layers.snapshots.clear();
    let mut detached = host.layers.clone();
    detached.settle(&[]);
    assert_eq!((detached.garbage(&[]), detached.job(&[])), (vec![], None));

    assert!(host.layers.job(&host.chains()).is_some());
    host.files.insert("/pool/backup".into(), (Some(host.top.clone()), BTreeSet::new()));
    host.top = "/pool/backup".into();
    host.settle();
    assert!(!host.consolidate(true));
}

#[test]
fn a_merged_layer_is_superseded_and_one_that_may_be_attached_is_not() {
    let mut host = Host::new();
    host.take("one", true);
    let layer = host.top.clone();
    assert!(!host.layers.is_superseded(&layer));
    host.layers.snapshots.clear();
    host.consolidate(true);
    assert_eq!((&*host.top, host.layers.is_superseded(&layer)), (BASE, true));

    host.overlay(BASE, false);
    let pending = host.layers.files.iter().find(|it| it.1.replaces.is_some()).unwrap().0;
    assert!(!host.layers.is_superseded(pending));
}
