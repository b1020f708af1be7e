//! Interns the locations and names that events refer to.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use stridescope_profile::{DataObject, Location, Name, Region};

/// The default is the unknown location.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Site(pub u32);

/// A variable or a kernel. The default has no name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Label(pub u32);

pub struct Labels {
    locations: Vec<Arc<Location>>,
    sites: FxHashMap<Arc<Location>, Site>,
    region_sites: FxHashMap<(Site, Region), Site>,
    regions: FxHashMap<Site, Region>,
    names: Vec<Option<Name>>,
    /// For the labels of which more than a name is known.
    objects: FxHashMap<Label, DataObject>,
    labels: FxHashMap<NameBytes, Label>,
}

/// A name that is looked up by its bytes, which then need not be checked as UTF-8.
#[derive(PartialEq, Eq)]
struct NameBytes(Name);

impl std::hash::Hash for NameBytes {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.0.as_bytes().hash(state);
    }
}

impl std::borrow::Borrow<[u8]> for NameBytes {
    fn borrow(&self) -> &[u8] {
        self.0.as_bytes()
    }
}

impl Default for Labels {
    fn default() -> Self {
        Self {
            locations: vec![Arc::default()],
            sites: FxHashMap::from_iter([(Arc::default(), Site::default())]),
            region_sites: FxHashMap::default(),
            regions: FxHashMap::default(),
            names: vec![None],
            objects: FxHashMap::default(),
            labels: FxHashMap::default(),
        }
    }
}

impl Labels {
    pub fn intern_location(&mut self, location: Location) -> Site {
        *self.sites.entry(Arc::new(location)).or_insert_with_key(|location| {
            self.locations.push(location.clone());
            Site(self.locations.len() as u32 - 1)
        })
    }

    /// The site for the location of `site` inside `region`.
    pub fn intern_region_site(&mut self, site: Site, region: Region) -> Site {
        *self.region_sites.entry((site, region)).or_insert_with_key(|(_, region)| {
            self.locations.push(self.locations[site.0 as usize].clone());
            let region_site = Site(self.locations.len() as u32 - 1);
            self.regions.insert(region_site, region.clone());
            region_site
        })
    }

    pub fn get_region(&self, site: Site) -> Option<&Region> {
        self.regions.get(&site)
    }

    /// Sets the function of `site`, unless it has one.
    pub fn set_missing_function(&mut self, site: Site, function: impl FnOnce() -> Option<Name>) {
        let location = &mut self.locations[site.0 as usize];
        if location.function.is_none() && site != Site::default() {
            Arc::make_mut(location).function = function();
        }
    }

    #[inline]
    pub fn intern_name(&mut self, text: &[u8]) -> Label {
        match self.labels.get(text) {
            Some(&label) => label,
            None if text.is_empty() => Label::default(),
            None => *self.labels.entry(NameBytes(String::from_utf8_lossy(text).into())).or_insert_with_key(|name| {
                self.names.push(Some(name.0.clone()));
                Label(self.names.len() as u32 - 1)
            }),
        }
    }

    /// For memory that the runtime gives no name.
    pub fn intern_object(&mut self, object: &DataObject) -> Label {
        let label = self.intern_name(object.get_name().as_bytes());
        self.objects.entry(label).or_insert_with(|| object.clone());
        label
    }

    pub fn get_object(&self, label: Label) -> Option<DataObject> {
        self.objects.get(&label).cloned().or_else(|| self.get_name(label).cloned().map(DataObject::new_named))
    }

    pub fn get_location(&self, site: Site) -> &Arc<Location> {
        &self.locations[site.0 as usize]
    }

    pub fn get_name(&self, label: Label) -> Option<&Name> {
        self.names[label.0 as usize].as_ref()
    }
}
