// Without validatorUrl: null, Swagger UI would send the document to a public validator.
SwaggerUIBundle({ url: "openapi.json", dom_id: "#docs", validatorUrl: null, tryItOutEnabled: true });
