#include <gpuarena/vector.hpp>

template class gpuarena::vector<int>;
