// The last arguments of an atomic on shared memory. Without them it has the scope of the device,
// which takes a feature that may be off.
#extension GL_KHR_memory_scope_semantics : require
#define IN_WORKGROUP gl_ScopeWorkgroup, gl_StorageSemanticsNone, gl_SemanticsRelaxed
