//! The Sanitizer's functions, and the events that it reports.

use alloc::string::String;
use core::ffi::{CStr, c_char, c_int, c_void};

use crate::vendor::{Callback, Handle};

library!(Sanitizer {
    subscribe = sanitizerSubscribe(*mut Handle, Callback, *mut c_void);
    enable_callback = sanitizerEnableCallback(u32, Handle, u32, u32);
    add_patches = sanitizerAddPatches(*const u8, Handle);
    patch_instructions = sanitizerPatchInstructions(u32, Handle, *const c_char);
    patch_module = sanitizerPatchModule(Handle);
    unpatch_module = sanitizerUnpatchModule(Handle);
    function_range = sanitizerGetFunctionPcAndSize(Handle, *const c_char, *mut u64, *mut u64);
    set_launch_data = sanitizerSetLaunchCallbackData(Handle, Handle, Handle, u64);
    allocate = sanitizerAlloc(Handle, *mut u64, usize);
    allocate_on_host = sanitizerAllocHost(Handle, *mut *mut c_void, usize);
    fill = sanitizerMemset(u64, c_int, usize, Handle);
    upload = sanitizerMemcpyHostToDeviceAsync(u64, *const c_void, usize, Handle);
    download = sanitizerMemcpyDeviceToHost(*mut c_void, u64, usize, Handle);
    stream_handle = sanitizerGetStreamHandle(Handle, Handle, *mut Handle);
    synchronize = sanitizerStreamSynchronize(Handle);
});

/// A domain, and a callback in it.
type Id = (u32, u32);

const DRIVER_API: u32 = 1;

// Driver functions, each followed by its variant for a per-thread default stream.
/// `cuLaunchKernel` and `cuLaunchCooperativeKernel`.
const LAUNCH_FUNCTIONS: [u32; 4] = [307, 442, 477, 478];
/// `cuLaunchKernelEx`.
const CONFIGURED_LAUNCH_FUNCTIONS: [u32; 2] = [652, 653];
const GRAPH_LAUNCH_FUNCTIONS: [u32; 2] = [514, 515];
/// `cuStreamBeginCapture`, its `_v2`, and `cuStreamBeginCaptureToGraph`.
const BEGIN_CAPTURE_FUNCTIONS: [u32; 6] = [495, 496, 539, 540, 720, 721];
const END_CAPTURE_FUNCTIONS: [u32; 2] = [497, 498];

const CONTEXT_DESTROYING: Id = (3, 4);
const STREAM_DESTROYING: Id = (3, 7);
const MODULE_LOADED: Id = (3, 9);
const MODULE_UNLOADING: Id = (3, 10);
const ALLOCATED: Id = (3, 11);
const ALLOCATED_IN_STREAM: Id = (3, 15);
const STREAM_SYNCHRONIZED: Id = (4, 1);
const CONTEXT_SYNCHRONIZED: Id = (4, 2);
const LAUNCHING: Id = (5, 1);
const GRAPH_CREATING: Id = (10, 1);
const GRAPH_DESTROYING: Id = (10, 3);
const NODE_LAUNCHING: Id = (10, 4);

const KERNEL_NODE: u32 = 0;

/// `Sanitizer_CallbackData`.
#[repr(C)]
struct DriverCall {
    is_exit: u32,
    function_name: *const c_char,
    parameters: *const Handle,
    status: *const u32,
    kernel_name: *const c_char,
    context: Handle,
}

/// A context, and the `CUfunction` or `CUkernel` that the program passes to a launch function.
pub type EntryPoint = (Handle, Handle);

/// The arguments of a launch function. The kernel's module may not be loaded yet.
pub struct KernelCall<'a> {
    pub entry_point: EntryPoint,
    pub name: Option<&'a CStr>,
    pub grid: [u32; 3],
    pub block: [u32; 3],
}

/// `Sanitizer_LaunchData`.
#[repr(C)]
pub struct Launch {
    pub context: Handle,
    driver_stream: Handle,
    stream: Handle,
    pub module: Handle,
    pub function: Handle,
    name: *const c_char,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    cluster: [u32; 3],
    grid_id: u64,
    pub handle: Handle,
    device: c_int,
    graph_context: Handle,
    graph_driver_stream: Handle,
    graph_stream: Handle,
}

/// `Sanitizer_GraphNodeLaunchData`.
#[repr(C)]
struct NodeLaunch {
    graph: Handle,
    launch_id: u32,
    node: Handle,
    node_type: u32,
    launch: Launch,
    /// Another member of the union is longer.
    rest_of_union: u64,
    is_upload: u32,
}

pub enum Event<'a> {
    ModuleLoaded { context: Handle, module: Handle, cubin: &'a [u8] },
    ModuleUnloading { module: Handle },
    Allocated { address: u64, bytes: u64 },
    Launching { launch: &'a Launch, stream: Handle, graph: Option<Handle> },
    KernelCallEntered(KernelCall<'a>),
    GraphCallEntered { graph: Handle },
    CallExited,
    CaptureBegan { stream: Handle },
    CaptureEnded { stream: Handle },
    GraphCreating,
    GraphDestroying { graph: Handle },
    StreamDone { stream: Handle },
    StreamDestroying { stream: Handle },
    ContextDone { context: Handle },
    ContextDestroying { context: Handle },
}

impl Sanitizer {
    pub fn subscribe_to_events(&self, callback: Callback) -> Result<(), String> {
        let mut subscriber = 0;
        let resources =
            [CONTEXT_DESTROYING, STREAM_DESTROYING, MODULE_LOADED, MODULE_UNLOADING, ALLOCATED, ALLOCATED_IN_STREAM];
        let work =
            [STREAM_SYNCHRONIZED, CONTEXT_SYNCHRONIZED, LAUNCHING, GRAPH_CREATING, GRAPH_DESTROYING, NODE_LAUNCHING];
        let functions = [
            &LAUNCH_FUNCTIONS[..],
            &CONFIGURED_LAUNCH_FUNCTIONS,
            &GRAPH_LAUNCH_FUNCTIONS,
            &BEGIN_CAPTURE_FUNCTIONS,
            &END_CAPTURE_FUNCTIONS,
        ];
        // SAFETY: it writes one handle, which the other calls get.
        unsafe {
            (self.subscribe)(&mut subscriber, callback, core::ptr::null_mut()).check_status("sanitizerSubscribe")?;
            // An older library rejects the identifier of a function that it does not know, and never reports it.
            functions.concat().into_iter().for_each(|id| _ = (self.enable_callback)(1, subscriber, DRIVER_API, id));
            resources.into_iter().chain(work).try_for_each(|(domain, id)| {
                (self.enable_callback)(1, subscriber, domain, id).check_status("sanitizerEnableCallback")
            })
        }
    }
}

impl Launch {
    pub fn get_name(&self) -> &CStr {
        // SAFETY: the Sanitizer passes null or a terminated name.
        if self.name.is_null() { c"" } else { unsafe { CStr::from_ptr(self.name) } }
    }
}

impl Event<'_> {
    /// # Safety
    /// These are the arguments of a callback that has not returned yet.
    pub unsafe fn new(domain: u32, id: u32, data: *const c_void) -> Option<Self> {
        // SAFETY: each event reads only fields of its own data. Those before them are words.
        unsafe {
            let word = |index| data.cast::<Handle>().add(index).read();
            Some(match (domain, id) {
                MODULE_LOADED => {
                    let cubin =
                        if word(3) == 0 { &[] } else { core::slice::from_raw_parts(word(3) as *const u8, word(2)) };
                    Self::ModuleLoaded { context: word(0), module: word(1), cubin }
                }
                MODULE_UNLOADING => Self::ModuleUnloading { module: word(1) },
                ALLOCATED | ALLOCATED_IN_STREAM => Self::Allocated { address: word(0) as u64, bytes: word(1) as u64 },
                LAUNCHING => {
                    let launch = &*data.cast::<Launch>();
                    Self::Launching { launch, stream: launch.stream, graph: None }
                }
                (DRIVER_API, _) => return Self::from_driver_call(id, &*data.cast()),
                NODE_LAUNCHING => {
                    let node = data.cast::<NodeLaunch>();
                    let node = ((*node).node_type == KERNEL_NODE && (*node).is_upload == 0).then(|| &*node)?;
                    Self::Launching { launch: &node.launch, stream: node.launch.graph_stream, graph: Some(node.graph) }
                }
                GRAPH_CREATING => Self::GraphCreating,
                GRAPH_DESTROYING => Self::GraphDestroying { graph: word(1) },
                STREAM_SYNCHRONIZED => Self::StreamDone { stream: word(2) },
                STREAM_DESTROYING => Self::StreamDestroying { stream: word(2) },
                CONTEXT_SYNCHRONIZED => Self::ContextDone { context: word(0) },
                CONTEXT_DESTROYING => Self::ContextDestroying { context: word(0) },
                _ => return None,
            })
        }
    }

    /// # Safety
    /// `call` is that of the driver function `id`, and its callback has not returned yet.
    unsafe fn from_driver_call(id: u32, call: &DriverCall) -> Option<Self> {
        let is_exit = call.is_exit != 0;
        // SAFETY: each function's parameters start with a handle or a pointer. Two arrays of dimensions follow it in
        // `LAUNCH_FUNCTIONS`, and start the structure that it points to in `CONFIGURED_LAUNCH_FUNCTIONS`.
        unsafe {
            let first_parameter = call.parameters.as_ref().copied()?;
            if BEGIN_CAPTURE_FUNCTIONS.contains(&id) {
                return (is_exit && call.status.as_ref() == Some(&0))
                    .then_some(Self::CaptureBegan { stream: first_parameter });
            } else if END_CAPTURE_FUNCTIONS.contains(&id) {
                return is_exit.then_some(Self::CaptureEnded { stream: first_parameter });
            } else if is_exit {
                return Some(Self::CallExited);
            } else if GRAPH_LAUNCH_FUNCTIONS.contains(&id) {
                return Some(Self::GraphCallEntered { graph: first_parameter });
            }
            let (function, dimensions) = if CONFIGURED_LAUNCH_FUNCTIONS.contains(&id) {
                (call.parameters.add(1).read(), first_parameter as *const [[u32; 3]; 2])
            } else {
                (first_parameter, call.parameters.add(1).cast())
            };
            let [grid, block] = *dimensions.as_ref()?;
            let name = (!call.kernel_name.is_null()).then(|| CStr::from_ptr(call.kernel_name));
            Some(Self::KernelCallEntered(KernelCall { entry_point: (call.context, function), name, grid, block }))
        }
    }
}
