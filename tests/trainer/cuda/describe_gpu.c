/* Prints cuDNN's version and its description of GPU 0, in the form that test_plans.c takes. */
#include <cudnn.h>
#include <stdio.h>

int main(void)
{
    printf("cuDNN %zu, built against %d\n", cudnnGetVersion(), CUDNN_VERSION);
#if CUDNN_VERSION >= 90800
    if (cudnnGetVersion() < 90800) {
        puts("cuDNN describes a GPU only from version 9.8");
        return 77;
    }
    cudnnBackendDescriptor_t device;
    const int32_t index = 0;
    char json[4096] = "";
    int64_t length = 0;
    if (cudnnBackendCreateDescriptor(CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR, &device) ||
        cudnnBackendSetAttribute(device, CUDNN_ATTR_DEVICEPROP_DEVICE_ID, CUDNN_TYPE_INT32, 1,
                                 &index) ||
        cudnnBackendFinalize(device) ||
        cudnnBackendGetAttribute(device, CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION, CUDNN_TYPE_CHAR,
                                 sizeof json - 1, &length, json)) {
        cudnnGetLastErrorString(json, sizeof json);
        printf("cuDNN cannot describe GPU 0: %s\n", json);
        return 1;
    }
    puts(json);
#endif
    return 0;
}
