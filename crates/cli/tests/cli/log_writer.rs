//! Writes offload logs of each dialect, with known totals. The benchmarks use them too.

use std::io::{self, Write};

pub const DIALECTS: [&str; 7] = ["pgi", "notify", "cray1", "cray2", "cray3", "info", "trace"];

pub const ARRAY_BYTES: u64 = 8000;

/// Each round uploads one variable, launches a kernel, and downloads the variable.
pub fn write_log(out: &mut impl Write, dialect: &str, variable_count: u64, round_count: u64) -> io::Result<()> {
    let get_addresses = |index: u64| (0x7f00_0000_0000 + index * 16384, 0x7_0020_0000 + index * 8192);
    for index in (0..variable_count).filter(|_| dialect == "pgi") {
        writeln!(
            out,
            "pgi_uacc_mirror_alloc(size=1000,elemsize=8,hosthandle={:#x},lineno=5,name=rho{index})",
            get_addresses(index).0
        )?;
    }
    for round in 0..round_count {
        let index = round * 7919 % variable_count;
        let (host, device) = get_addresses(index);
        let line = 10 + index % 40;
        let name = format!("rho{index}");
        let text = match dialect {
            "pgi" => {
                let request = format!(
                    "devptr={device:#x},hostptr={host:#x},poffset=0,offset=0,stride=1,size=1000,extent=1000,eltsize=8,lineno={line},\
                     name={name},flags=0x200=present,threadid=1"
                );
                let copy = format!(
                    "devdst={device:#x},hostsrc={host:#x},offset=0,stride=1,size=1000,eltsize=8,lineno={line},name={name}"
                );
                format!(
                    "pgi_uacc_begin( file=step.f90, function=step, lines=1:90, startline={line}, endline=60, devid=0, threadid=1 )\n\
                     pgi_uacc_dataon({request})\npgi_uacc_dataup({request})\npgi_uacc_cuda_dataup1({copy},thread=1)\n\
                     Function 0 = 0x2000 = step_{line}_gpu\n      64x1x1 = grid size\n      128x1x1 = block size\n\
                     Arguments to function 0 step_{line}_gpu dindex=1 threadid=1 device=0:\npgi_uacc_cuda_wait done\n\
                     pgi_uacc_dataoff({request})\npgi_uacc_cuda_datadown1({copy},async=-1,thread=1)\n"
                )
            }
            "notify" => {
                let location = format!("file=step.f90 function=step line={line} device=0 threadid=1");
                format!(
                    "Enter enter data construct {location}\ncreate CUDA data  bytes=8000 {location}\nupload CUDA data  {location} variable={name}(:) bytes=8000\n\
                     Leave enter data step.f90 step:{line} device=0 threadid=1\n\
                     launch CUDA kernel  {location} num_gangs=64 num_workers=1 vector_length=128 grid=64 block=128\n\
                     download CUDA data  {location} variable={name}(:) bytes=8000\ndelete CUDA data  devaddr={device:#x} bytes=8192 {location}\n"
                )
            }
            "cray1" => format!(
                "ACC: Transfer 1 items (to acc 8000 bytes, to host 0 bytes) from step.f90:{line}\n\
                 ACC: Execute kernel step_$ck_L{line}_1 async(auto) from step.f90:{line}\nACC: Wait async(auto) from step.f90:{line}\n\
                 ACC: Transfer 1 items (to acc 0 bytes, to host 8000 bytes) from step.f90:{line}\n"
            ),
            "cray2" => format!(
                "ACC: Start transfer 1 items from step.f90:{line}\nACC:       allocate, copy to acc '{name}(:)' (8000 bytes)\n\
                 ACC: End transfer (to acc 8000 bytes, to host 0 bytes)\n\
                 ACC: Execute kernel step_$ck_L{line}_1 blocks:64 threads:128 async(auto) from step.f90:{line}\n\
                 ACC: Start transfer 1 items from step.f90:{line}\nACC:       copy to host, free '{name}(:)' (8000 bytes)\n\
                 ACC: End transfer (to acc 0 bytes, to host 8000 bytes)\n"
            ),
            "cray3" => {
                let start = format!(
                    "ACC: Start transfer 1 items from step.f90:{line}\nACC:   Trans 1\nACC:       Simple transfer of '{name}(:)' (8000 bytes)\n\
                     ACC:            host ptr {host:x}\nACC:            flags: ALLOCATE COPY_HOST_TO_ACC ACQ_PRESENT REG_PRESENT\n"
                );
                format!(
                    "{start}ACC:            add to present table index 0: host {host:x} to {:x}, acc {device:x}\n\
                     ACC:            copy host to acc ({host:x} to {device:x})\n\
                     ACC:                internal copy host to acc (host {host:x} to acc {device:x}) size = 8000\n\
                     ACC: End transfer (to acc 8000 bytes, to host 0 bytes)\n\
                     ACC: Start kernel step_$ck_L{line}_1 async(auto) from step.f90:{line}\nACC:       blocks:  64\nACC:      threads:  128\nACC: End kernel\n\
                     {start}ACC:                interal copy acc to host (acc {device:x} to host {host:x}) size = 8000\n\
                     ACC:            remove acc {device:x} from present table index 0\nACC: End transfer (to acc 0 bytes, to host 8000 bytes)\n",
                    host + ARRAY_BYTES
                )
            }
            "info" => {
                let info = "omptarget device 0 info:";
                let entry = format!("HstPtrBegin={host:#018x}, TgtPtrBegin={device:#018x}, Size=8000");
                format!(
                    "{info} Entering OpenMP kernel at step.c:{line}:1 with 1 arguments:\n{info} tofrom({name})[8000] (implicit)\n\
                     {info} Creating new map entry with HstPtrBase={host:#018x}, {entry}, DynRefCount=1, HoldRefCount=0, Name={name}\n\
                     {info} Copying data from host to device, HstPtr={host:#018x}, TgtPtr={device:#018x}, Size=8000, Name={name}\n\
                     \"PluginInterface\" device 0 info: Launching kernel __omp_offloading_fe_51_step_l{line} with 64 blocks and 128 threads in SPMD mode\n\
                     {info} Mapping exists with {entry}, DynRefCount=0 (decremented, delayed deletion), HoldRefCount=0\n\
                     {info} Copying data from device to host, TgtPtr={device:#018x}, HstPtr={host:#018x}, Size=8000, Name={name}\n\
                     {info} Removing map entry with {entry}, Name={name}\n"
                )
            }
            _ => format!(
                "Call                __tgt_rtl_data_alloc:        2us {device:#x} (             0,           8000, {host:#x})\n\
                 Call         __tgt_rtl_data_submit_async:       30us              0 (             0, {device:#x}, {host:#x},           8000, 0x7ffc56260e40)\n\
                 DEVID:  0 SGN:2 ConstWGSize:256  args: 3 teamsXthrds:(  64X 128) reqd:(   0X   0) tripcount:1000 rpc:1 n:__omp_offloading_fe_51_step_l{line}\n\
                 Call             __tgt_rtl_launch_kernel:       38us              0 (             0, 0x0000003edc30, 0x000000438090,              3)\n\
                 Call       __tgt_rtl_data_retrieve_async:       25us              0 (             0, {host:#x}, {device:#x},           8000, 0x7ffc56260e40)\n\
                 Call               __tgt_rtl_data_delete:        1us              0 (             0, {device:#x})\n"
            ),
        };
        out.write_all(text.as_bytes())?;
    }
    Ok(())
}
