struct Numbers { vectors: u32, alpha: f32 }

@group(0) @binding(0) var<storage, read_write> a: array<vec4f>;  // a vec4f moves 16 bytes at once
@group(0) @binding(1) var<storage, read> x: array<f32>;
@group(0) @binding(2) var<storage, read> y: array<vec4f>;
@group(0) @binding(3) var<uniform> numbers: Numbers;

@compute @workgroup_size(256)
fn update(@builtin(global_invocation_id) id: vec3u) {
    let j = id.x;
    let i = id.y;
    if j < numbers.vectors {
        a[i * numbers.vectors + j] += numbers.alpha * x[i] * y[j];
    }
}
