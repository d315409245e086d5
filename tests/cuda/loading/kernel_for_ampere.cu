// Later cards have no code for this one, as they have none for several of the back end's.
__global__ void kernel_for_ampere(int* flag) { *flag = 1; }
